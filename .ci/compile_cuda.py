"""Takes CUDA sources through NVRTC and ptxas. Fails on a spill, or on a product without tensor cores."""

import argparse
import ctypes
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from os import cpu_count
from pathlib import Path

# Plain products, and attention in `f32`, are exact, so they have no tensor cores.
NEEDS_TENSOR_CORES = re.compile(r"hopper|fragments_product|(attention|query_gradient|key_gradient)_kernel.*f16")


@dataclass
class Kernel:
    name: str
    registers: int
    spilled_bytes: int
    has_tensor_cores: bool

    def fault(self) -> str | None:
        if self.spilled_bytes > 0:
            return f"spills {self.spilled_bytes} bytes"
        if NEEDS_TENSOR_CORES.search(self.name) and not self.has_tensor_cores:
            return "has no tensor-core instruction"
        return None


class Toolkit:
    """NVIDIA's wheels, as pip unpacks them."""

    def __init__(self, folder: Path) -> None:
        for builtins in folder.glob("cuda_nvrtc/lib/libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins))
        self.nvrtc = ctypes.CDLL(str(folder / "cuda_nvrtc/lib/libnvrtc.so.12"))
        self.includes = [f"--include-path={include}" for include in folder.glob("*/include")]
        self.ptxas = folder / "cuda_nvcc/bin/ptxas"

    def ptx(self, source: Path, architecture: str) -> str:
        program = ctypes.c_void_p()
        self.nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None)
        options = [option.encode() for option in [f"--gpu-architecture={architecture}", *self.includes]]
        status = self.nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
        if status != 0:
            raise RuntimeError(self.text("ProgramLog", program))
        return self.text("PTX", program)

    def text(self, part: str, program: ctypes.c_void_p) -> str:
        size = ctypes.c_size_t()
        getattr(self.nvrtc, f"nvrtcGet{part}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(self.nvrtc, f"nvrtcGet{part}")(program, text)
        return text.value.decode()

    def compile(self, source: Path) -> Kernel:
        # As CubeCL does, since `wgmma` exists only in this form of Hopper's instruction set.
        architecture = source.parent.name.replace("sm_90", "sm_90a")
        ptx = self.ptx(source, architecture)
        ptx_file = source.with_suffix(".ptx")
        ptx_file.write_text(ptx)
        command = [str(self.ptxas), "-v", f"-arch={architecture}", str(ptx_file), "-o", f"{ptx_file}.cubin"]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        return Kernel(
            name=f"{architecture}/{source.stem}",
            registers=max(map(int, re.findall(r"Used (\d+) registers", report))),
            spilled_bytes=sum(map(int, re.findall(r"(\d+) bytes spill stores", report))),
            has_tensor_cores="mma.sync" in ptx or "wgmma.mma_async" in ptx,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("toolkit", type=Path, help="the `nvidia` folder of the wheels")
    parser.add_argument("sources", type=Path, help="has a folder for each architecture, such as sm_80")
    args = parser.parse_args()

    with ThreadPoolExecutor(cpu_count()) as pool:
        kernels = list(pool.map(Toolkit(args.toolkit).compile, sorted(args.sources.glob("sm_*/*.cu"))))
    with_tensor_cores = sum(kernel.has_tensor_cores for kernel in kernels)
    most_registers = max(kernel.registers for kernel in kernels)
    print(f"{len(kernels)} kernels, {with_tensor_cores} with tensor cores; at most {most_registers} registers")
    faults = [f"{kernel.name} {kernel.fault()}" for kernel in kernels if kernel.fault()]
    if faults or with_tensor_cores == 0:
        sys.exit("\n".join(faults) or "no kernel uses tensor cores")


if __name__ == "__main__":
    main()
