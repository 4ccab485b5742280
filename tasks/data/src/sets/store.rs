use burn::tensor::kind::Basic;
use burn::tensor::{Device, Element, Int, Tensor, TensorData};
use manynode_train::device;

/// The values that are brought into the cache at once.
const WARMED: usize = 4096;
/// The processor fetches ahead in a wider row by itself.
const WIDEST_WARMED: usize = 256;

/// Rows of equal width. They live on the device if they fit in one of its buffers, and otherwise on
/// the host, from where each batch is copied.
#[derive(Clone, Debug)]
pub(super) enum Store<K: Basic, E> {
    Device(Box<Tensor<2, K>>),
    Host { values: Vec<E>, width: usize },
}

impl<K: Basic, E: Element> Store<K, E> {
    pub(super) fn new(values: Vec<E>, width: usize, device: &Device) -> Self {
        if !fits_on(device, values.len()) {
            return Self::Host { values, width };
        }
        let shape = [values.len() / width, width];
        Self::Device(Box::new(Tensor::from_data(
            TensorData::new(values, shape),
            &device.clone().without_autodiff(),
        )))
    }

    pub(super) fn is_on_device(&self) -> bool {
        matches!(self, Self::Device(_))
    }

    pub(super) fn to_vec(&self) -> Vec<E> {
        match self {
            Self::Device(all) => all.to_data().iter().collect(),
            Self::Host { values, .. } => values.clone(),
        }
    }

    pub(super) fn gather(&self, rows: &[usize], device: &Device) -> Tensor<2, K> {
        let plain = device.clone().without_autodiff();
        match self {
            Self::Device(all) => {
                let indices =
                    TensorData::new(rows.iter().map(|&row| row as i32).collect(), [rows.len()]);
                all.clone()
                    .select(0, Tensor::<1, Int>::from_data(indices, &all.device()))
                    .to_device(&plain)
            }
            Self::Host { values, width } => {
                let mut gathered = Vec::with_capacity(rows.len() * width);
                let row_at = |row: &usize| &values[row * width..][..*width];
                for rows in rows.chunks((WARMED / width).max(1)) {
                    if *width <= WIDEST_WARMED {
                        rows.iter().map(row_at).for_each(warm);
                    }
                    rows.iter().for_each(|row| gathered.extend_from_slice(row_at(row)));
                }
                Tensor::from_data(TensorData::new(gathered, [rows.len(), *width]), &plain)
            }
        }
    }
}

/// Reads a value of each cache line. Such reads of many rows wait for the memory together, where copies would
/// wait one after another.
fn warm<E: Copy>(row: &[E]) {
    for &value in row.iter().step_by(64 / size_of::<E>()) {
        std::hint::black_box(value);
    }
}

/// Whether this many four-byte values should be kept on a GPU. On the CPU, plain vectors are quicker.
pub(super) fn fits_on(device: &Device, values: usize) -> bool {
    !device::is_cpu(device) && values <= device::binding_limit(device).min(1 << 30) / 4
}
