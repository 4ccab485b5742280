/// The figures of a run's logged steps, under the names that they have in `metrics.csv`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct History {
    pub(crate) columns: Vec<String>,
    /// A row from before a column first appeared is shorter.
    pub(crate) rows: Vec<Vec<Option<f64>>>,
}

impl History {
    /// With no rows yet.
    pub fn with_columns(columns: &[&str]) -> Self {
        Self { columns: columns.iter().map(|&name| name.into()).collect(), rows: Vec::new() }
    }

    /// Adds a row, and any columns that are new.
    pub fn push<'a>(&mut self, figures: impl IntoIterator<Item = (&'a str, Option<f64>)>) {
        let mut row = vec![None; self.columns.len()];
        for (place, (name, value)) in figures.into_iter().enumerate() {
            let is_in_place = self.columns.get(place).is_some_and(|column| column == name);
            match is_in_place.then_some(place).or_else(|| self.position(name)) {
                Some(at) => row[at] = value,
                None => {
                    self.columns.push(name.to_owned());
                    row.push(value);
                }
            }
        }
        self.rows.push(row);
    }

    /// Drops the last row.
    pub fn pop(&mut self) {
        self.rows.pop();
    }

    /// The names of the columns.
    pub fn columns(&self) -> &[String] {
        &self.columns
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// Whether it has no rows.
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// One figure, if that row has it.
    pub fn get(&self, row: usize, name: &str) -> Option<f64> {
        *self.rows.get(row)?.get(self.position(name)?)?
    }

    /// A figure of the last row.
    pub fn last(&self, name: &str) -> Option<f64> {
        self.get(self.len().checked_sub(1)?, name)
    }

    /// All figures of one row, with their names.
    pub fn row(&self, row: usize) -> impl Iterator<Item = (&str, Option<f64>)> {
        let cell = move |at: usize| *self.rows.get(row)?.get(at)?;
        self.columns.iter().enumerate().map(move |(at, name)| (name.as_str(), cell(at)))
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column == name)
    }
}
