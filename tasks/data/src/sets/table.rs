use burn::tensor::{Device, Float, Int};
use manynode_base::{Key, Result, require};
use manynode_train::{Dataset, Permutation};

use super::store::Store;
use crate::batches::{Examples, Targets};
use crate::loaded::Loaded;
use crate::rules::held_out;
use crate::schema::Schema;

/// Rows of numbers, each with a class or with values to predict.
#[derive(Clone, Debug)]
pub struct Table {
    rows: usize,
    inputs: Store<Float, f32>,
    targets: StoredTargets,
    /// Empty if the rows have no clients.
    clients: Vec<u32>,
    checksum: u32,
}

#[derive(Clone, Debug)]
enum StoredTargets {
    /// The classes are kept on the host too, for partitions by class.
    Classes(Store<Int, i32>, Vec<i32>),
    Values(Store<Float, f32>),
}

impl Table {
    /// A table with one class for each row. `inputs` holds the rows one after another.
    pub fn of_classes(inputs: Vec<f32>, classes: Vec<u32>, device: &Device) -> Result<Self> {
        let rows = classes.len();
        let classes = classes.into_iter().map(|it| it as i32).collect();
        RawTable { rows, inputs, classes, ..RawTable::default() }.place(device)
    }

    /// A table of `rows` rows with values to predict. Both lists hold the rows one after another.
    pub fn of_values(
        rows: usize,
        inputs: Vec<f32>,
        values: Vec<f32>,
        device: &Device,
    ) -> Result<Self> {
        RawTable { rows, inputs, values, ..RawTable::default() }.place(device)
    }

    /// The same table, in which row `i` belongs to [client](Dataset::client) `clients[i]`.
    pub fn with_clients(self, clients: Vec<u32>) -> Result<Self> {
        let allowed = format!("given for each of {} rows", self.rows);
        require(clients.len() == self.rows, "data.client", allowed, clients.len())?;
        let mut checksum = crc32fast::Hasher::new_with_initial(self.checksum);
        checksum.update(bytemuck::cast_slice(&clients));
        Ok(Self { clients, checksum: checksum.finalize(), ..self })
    }

    /// A table that was standardised as `from` says, standardised as `to` says.
    #[must_use]
    pub fn restandardised(&self, from: &Schema, to: &Schema, device: &Device) -> Self {
        let mut inputs = self.inputs.to_vec();
        let [from, to] = [from, to].map(|schema| schema.mean.iter().zip(&schema.deviation).cycle());
        for ((value, from), to) in inputs.iter_mut().zip(from).zip(to) {
            *value = ((f64::from(*value) * from.1 + from.0 - to.0) / to.1) as f32;
        }
        let width = inputs.len() / self.rows;
        Self {
            rows: self.rows,
            checksum: self.checksum ^ crc32fast::hash(bytemuck::cast_slice(&inputs)),
            inputs: Store::new(inputs, width, device),
            targets: self.targets.clone(),
            clients: self.clients.clone(),
        }
    }
}

impl Dataset for Table {
    type Batch = Examples;

    fn examples(&self) -> usize {
        self.rows
    }

    fn batch(&self, examples: &[usize], device: &Device) -> Examples {
        let inputs = self.inputs.gather(examples, device);
        let targets = match &self.targets {
            StoredTargets::Classes(store, _) => {
                Targets::Classes(store.gather(examples, device).flatten(0, 1))
            }
            StoredTargets::Values(store) => Targets::Values(store.gather(examples, device)),
        };
        // Burn's Dropout and BatchNorm learn from their input whether they are training.
        Examples { inputs: if device.is_autodiff() { inputs.autodiff() } else { inputs }, targets }
    }

    fn class(&self, example: usize) -> Option<usize> {
        match &self.targets {
            StoredTargets::Classes(_, classes) => Some(classes[example] as usize),
            StoredTargets::Values(_) => None,
        }
    }

    fn client(&self, example: usize) -> Option<usize> {
        self.clients.get(example).map(|&client| client as usize)
    }

    fn is_on_device(&self) -> bool {
        self.inputs.is_on_device()
    }

    fn checksum(&self) -> Option<u32> {
        Some(self.checksum)
    }
}

/// A table on the host, as a reader makes it. One of `classes` and `values` is empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct RawTable {
    pub(crate) rows: usize,
    pub(crate) inputs: Vec<f32>,
    pub(crate) classes: Vec<i32>,
    pub(crate) values: Vec<f32>,
    /// Empty if the rows have no clients.
    pub(crate) clients: Vec<u32>,
}

/// Which statistics of the training rows the inputs are standardised by.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scaling {
    None,
    EachColumn,
    /// One mean and deviation for all columns, as suits pixels.
    Whole,
}

impl RawTable {
    /// Moves a `fraction` of the rows, always the same ones, to a second table. Both keep the order.
    pub(crate) fn hold_out(&mut self, fraction: f64) -> Result<Option<Self>> {
        let count = held_out(fraction, self.rows)?;
        let order = Permutation::new(Key::new(0).with("validation"), self.rows as u32);
        let is_held: Vec<_> =
            (0..self.rows as u32).map(|row| (order.get(row) as usize) < count).collect();
        Ok(self.split_off(&is_held))
    }

    /// Moves the marked rows, if there are any, to a second table.
    pub(crate) fn split_off(&mut self, is_marked: &[bool]) -> Option<Self> {
        let count = is_marked.iter().filter(|&&is_marked| is_marked).count();
        if count == 0 {
            return None;
        }
        self.rows -= count;
        Some(Self {
            rows: count,
            inputs: extract_rows(&mut self.inputs, is_marked),
            classes: extract_rows(&mut self.classes, is_marked),
            values: extract_rows(&mut self.values, is_marked),
            clients: extract_rows(&mut self.clients, is_marked),
        })
    }

    /// Replaces each NaN among the inputs of both tables by its feature's mean in this one. The error is
    /// a feature that has no value to take a mean of.
    pub(crate) fn fill_missing(
        &mut self,
        validation: Option<&mut Self>,
    ) -> std::result::Result<(), usize> {
        let width = self.inputs.len() / self.rows;
        let mut sums = vec![0.0; width];
        let mut counts = vec![0_usize; width];
        for (at, &value) in self.inputs.iter().enumerate().filter(|(_, value)| !value.is_nan()) {
            sums[at % width] += f64::from(value);
            counts[at % width] += 1;
        }
        if let Some(feature) = counts.iter().position(|&count| count == 0) {
            return Err(feature);
        }
        for table in [self].into_iter().chain(validation) {
            for (at, value) in
                table.inputs.iter_mut().enumerate().filter(|(_, value)| value.is_nan())
            {
                *value = (sums[at % width] / counts[at % width] as f64) as f32;
            }
        }
        Ok(())
    }

    /// Standardises the tables and puts them on the device.
    pub(crate) fn load(
        mut self,
        mut validation: Option<Self>,
        mut schema: Schema,
        scaling: Scaling,
        device: &Device,
    ) -> Result<Loaded<Table>> {
        if scaling != Scaling::None {
            let width = if scaling == Scaling::Whole { 1 } else { schema.inputs };
            (schema.mean, schema.deviation) = moments(&self.inputs, width);
        }
        let mut checksum = crc32fast::Hasher::new();
        for table in [&mut self].into_iter().chain(&mut validation) {
            table.add_to(&mut checksum);
            let statistics = schema.mean.iter().zip(&schema.deviation).cycle();
            for (value, (mean, deviation)) in table.inputs.iter_mut().zip(statistics) {
                *value = ((f64::from(*value) - mean) / deviation) as f32;
            }
        }
        let train = self.place(device)?;
        let validation = validation.map(|it| it.place(device)).transpose()?;
        Ok(Loaded::with_checksum(train, validation, schema, checksum.finalize()))
    }

    fn add_to(&self, checksum: &mut crc32fast::Hasher) {
        checksum.update(bytemuck::cast_slice(&self.inputs));
        checksum.update(bytemuck::cast_slice(&self.classes));
        checksum.update(bytemuck::cast_slice(&self.values));
        checksum.update(bytemuck::cast_slice(&self.clients));
    }

    fn place(self, device: &Device) -> Result<Table> {
        let mut checksum = crc32fast::Hasher::new();
        self.add_to(&mut checksum);
        let checksum = checksum.finalize();
        let Self { rows, inputs, classes, values, clients } = self;
        let width = |len: usize| {
            let allowed = format!("{rows} equal rows with at least one value");
            require(len > 0 && len.is_multiple_of(rows), "data", allowed, format!("{len} values"))?;
            Ok::<_, manynode_base::Error>(len / rows)
        };
        let features = width(inputs.len())?;
        let targets = if classes.is_empty() {
            width(values.len())
                .map(|width| StoredTargets::Values(Store::new(values, width, device)))?
        } else {
            StoredTargets::Classes(Store::new(classes.clone(), 1, device), classes)
        };
        Ok(Table { rows, inputs: Store::new(inputs, features, device), targets, clients, checksum })
    }
}

/// Removes the marked rows from `values` and returns them.
fn extract_rows<T: Copy>(values: &mut Vec<T>, is_marked: &[bool]) -> Vec<T> {
    let width = values.len() / is_marked.len();
    let mut marked = Vec::new();
    let mut kept = 0;
    for (row, &is_marked) in is_marked.iter().enumerate() {
        let span = row * width..(row + 1) * width;
        if is_marked {
            marked.extend_from_slice(&values[span]);
        } else {
            values.copy_within(span, kept);
            kept += width;
        }
    }
    values.truncate(kept);
    marked
}

/// The mean and deviation of each of `width` columns. A constant column gets a deviation of 1.
pub(crate) fn moments(values: &[f32], width: usize) -> (Vec<f64>, Vec<f64>) {
    let average = |term: &dyn Fn(usize, f64) -> f64| {
        let mut sums = vec![0.0; width];
        for row in values.chunks_exact(width) {
            for (at, (sum, &value)) in sums.iter_mut().zip(row).enumerate() {
                *sum += term(at, value.into());
            }
        }
        sums.into_iter().map(|sum| sum / (values.len() / width) as f64).collect::<Vec<_>>()
    };
    let means = average(&|_, value| value);
    let variances = average(&|column, value| (value - means[column]).powi(2));
    let deviation = |(variance, mean): (&f64, &f64)| match variance.sqrt() {
        deviation if deviation > 1e-10 * mean.abs() => deviation,
        _ => 1.0,
    };
    let deviations = variances.iter().zip(&means).map(deviation).collect();
    (means, deviations)
}
