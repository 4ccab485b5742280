//! The mean all-reduce of 8 x 2M floats, beside Burn's operations and a plain in-place pass.

use burn::tensor::{Device, Tensor};
use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use manynode::{DeviceInfo, Rows};
use manynode_kernels::{Reduction, all_reduce, device::is_cpu, scale};

const NODES: usize = 8;
const WIDTH: usize = 2_000_000;

fn on_every_device(criterion: &mut Criterion) {
    for info in DeviceInfo::all() {
        let caveat = if info.is_software { " (software)" } else { "" };
        on_device(
            criterion,
            &format!("{}{caveat}", info.name),
            &info.open().expect("the device starts"),
        );
    }
}

fn on_device(criterion: &mut Criterion, name: &str, device: &Device) {
    let mut group = criterion.benchmark_group(name);
    group
        .sample_size(20)
        .throughput(Throughput::Bytes((2 * NODES * WIDTH * size_of::<f32>()) as u64));
    let mut time = |name: &str, work: &mut dyn FnMut()| {
        group.bench_function(name, |bencher| {
            bencher.iter(|| {
                work();
                device.sync().expect("the device works");
            });
        });
    };

    let mut tensor = Tensor::<2>::ones([NODES, WIDTH], device);
    let mut rows = Rows::zeros(NODES, WIDTH, device).expect("the rows fit");
    rows.assign(0, 0, tensor.clone()).expect("the shapes match");
    let mean = Reduction::mean(&[(0..NODES).collect()]);

    time("in-place pass", &mut || scale(&mut rows, 1.0).expect("the rows are on the device"));
    time("mean all-reduce", &mut || all_reduce(&mut rows, &mean).expect("the group fits"));
    time("mean_dim + repeat_dim", &mut || {
        let repeated = tensor.clone().mean_dim(0).repeat_dim(0, NODES);
        // On a GPU that is only a view, which must still be written to the rows.
        tensor.inplace(|rows| {
            if is_cpu(device) {
                repeated
            } else {
                rows.slice_assign([0..NODES, 0..WIDTH], repeated)
            }
        });
    });
}

criterion_group!(benches, on_every_device);
criterion_main!(benches);
