//! Guards for groups of rows, which take their steps apart.

use std::cmp::Reverse;
use std::ops::Range;

use super::{FAULT_ROW, Fault, Guard};
use crate::Result;
use crate::launch::Buffer;

impl Guard {
    /// A guard over some of its rows, which has seen what this one has. Waits for the device.
    pub fn part(&self, rows: Range<usize>) -> Result<Self> {
        let device = self.status.device();
        let part_of = |buffer: &Buffer| -> Result<_> {
            Ok(Buffer::from_values(&buffer.read()?[rows.clone()], &device))
        };
        Ok(Self {
            rows: rows.len(),
            policy: self.policy,
            factors: part_of(&self.factors)?,
            norms: part_of(&self.norms)?,
            status: Buffer::from_values(&self.status.read()?, &device),
        })
    }

    /// Takes in what its [parts](Self::part) have seen, each after its first row. Its status becomes that of
    /// the one with the earliest fault, or else with the most steps held back. Waits for the device.
    pub fn join(&mut self, parts: &[(usize, Self)]) -> Result<()> {
        if parts.is_empty() {
            return Ok(());
        }
        let had_fault = self.status()?.fault.is_some();
        let mut factors = self.factors.read()?;
        let mut norms = self.norms.read()?;
        let mut statuses = Vec::new();
        for (first_row, part) in parts {
            let rows = *first_row..first_row + part.rows;
            factors[rows.clone()].copy_from_slice(&part.factors.read()?);
            norms[rows].copy_from_slice(&part.norms.read()?);
            let seen = part.status()?;
            let mut status = part.status.read()?;
            // An older fault has its row in the whole already.
            if seen.fault.is_some() && !had_fault {
                status[FAULT_ROW] += *first_row as f32;
            }
            let fault = seen.fault.map(|Fault { step, row }| (step, first_row + row));
            statuses.push(((fault.is_none(), fault, Reverse(seen.skipped)), status));
        }
        let device = self.status.device();
        if let Some((_, status)) = statuses.iter().min_by_key(|(rank, _)| *rank) {
            self.status = Buffer::from_values(status, &device);
        }
        self.factors = Buffer::from_values(&factors, &device);
        self.norms = Buffer::from_values(&norms, &device);
        Ok(())
    }
}
