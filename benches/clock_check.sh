#!/usr/bin/env bash
# Checks the simulated clock against a real link: two ranks in two network namespaces, joined by a veth
# pair whose rate is limited in each direction. It needs root, iproute2 and Open MPI.
#
#   benches/clock_check.sh BINARY_BUILT_WITH_MPI [MBIT_PER_SECOND]
set -euo pipefail
manynode=$(realpath "$1")
rate=${2:-50}
work=$(mktemp -d)
spaces=("manynode-a-$$" "manynode-b-$$")
trap 'ip netns delete "${spaces[0]}"; ip netns delete "${spaces[1]}"; rm -rf "$work"' EXIT

for space in "${spaces[@]}"; do ip netns add "$space"; done
ip link add wire netns "${spaces[0]}" type veth peer name wire netns "${spaces[1]}"
for side in 0 1; do
    ip -n "${spaces[side]}" address add "192.0.2.$((side + 1))/24" dev wire
    ip -n "${spaces[side]}" link set lo up
    ip -n "${spaces[side]}" link set wire up
    tc -n "${spaces[side]}" qdisc add dev wire root tbf rate "${rate}mbit" burst 16kb latency 500ms
done

# Open MPI takes the second namespace for another machine, which this stands in for ssh to.
printf '#!/bin/sh\nshift\nexec ip netns exec %s sh -c "$*"\n' "${spaces[1]}" >"$work/enter"
chmod +x "$work/enter"
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 RAYON_NUM_THREADS=1
train=(train --json --device cpu --out "$work/run" --overwrite --set data.kind=synthetic --set data.features=784
    --set model.hidden=256 --set data.batch_size=512 --set eval.every=0 --set checkpoint.every=0 --set log.every=0)
field() { python3 -c "import json, sys; run = json.load(sys.stdin); print($1)"; }

step=$("$manynode" "${train[@]}" --nodes 1 --steps 200 | field '1 / run["node_steps_per_second"]')
echo "| Strategy | Eager limit | Communication, predicted | Measured | Whole run, predicted | Measured |"
echo "| --- | ---: | ---: | ---: | ---: | ---: |"
# Above its eager limit, 64 kB by default, Open MPI waits for the receiver before it sends.
for run in "ddp 100 65536" "ddp 100 4000000" "diloco 1000 65536" "diloco 1000 4000000"; do
    read -r strategy steps eager <<<"$run"
    ip netns exec "${spaces[0]}" mpirun --host 192.0.2.1,192.0.2.2 --bind-to none --mca plm_rsh_agent "$work/enter" \
        --mca btl self,tcp --mca btl_tcp_if_include wire --mca oob_tcp_if_include wire --mca rtc ^hwloc \
        --mca btl_tcp_eager_limit "$eager" \
        "$manynode" "${train[@]}" --nodes 2 --strategy "$strategy" --steps "$steps" \
        --set "cluster.bandwidth=$rate Mbit/s" --set "cluster.latency=50 us" --set "cluster.step_time=$step s" |
        field '"| %s | '"$eager"' | %.1f s | %.1f s | %.1f s | %.1f s |" % (run["strategy"], run["sim_communication_seconds"],
            run["measured_communication_seconds"], run["sim_seconds"], run["wall_seconds"])'
done
