//! The values of a setting that `manynode tune` may try.

use toml::Value;

use super::Setting;

/// The values of one setting that `manynode tune` searches, unless its user gives others.
///
/// Declare one with the `tune` clause of [`settings!`](crate::settings!), or with
/// [`Section::tune`](super::Section::tune). Both bounds belong to the range, and a setting that is a
/// whole number is rounded.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct SearchRange {
    /// What may be tried.
    pub values: SearchValues,
    /// Whether the setting changes the bytes that are sent.
    pub sets_traffic: bool,
}

/// What a [`SearchRange`] holds.
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "each is made by the method of `SearchRange` that has its name")]
pub enum SearchValues {
    Linear { low: f64, high: f64 },
    Log { low: f64, high: f64 },
    NearOne { low: f64, high: f64 },
    OneOf(Vec<Value>),
}

impl SearchRange {
    /// Numbers that are spread evenly, as suits a share.
    pub fn linear(low: f64, high: f64) -> Self {
        SearchValues::Linear { low, high }.into()
    }

    /// Positive numbers whose logarithms are spread evenly, as suits a learning rate.
    pub fn log(low: f64, high: f64) -> Self {
        SearchValues::Log { low, high }.into()
    }

    /// Numbers below 1 whose distances from 1 are spread as by [`log`](Self::log), as suits a decay.
    pub fn near_one(low: f64, high: f64) -> Self {
        SearchValues::NearOne { low, high }.into()
    }

    /// These values and no others.
    pub fn one_of<T: Setting>(values: impl IntoIterator<Item = T>) -> Self {
        SearchValues::OneOf(values.into_iter().map(|value| value.to_toml()).collect()).into()
    }

    /// Marks a setting that trades the loss against what is sent, such as the steps in a round. It is
    /// searched only if the objective counts time or bytes, since the loss alone would always choose
    /// the most traffic.
    pub fn sets_traffic(self) -> Self {
        Self { sets_traffic: true, ..self }
    }
}

impl From<SearchValues> for SearchRange {
    fn from(values: SearchValues) -> Self {
        Self { values, sets_traffic: false }
    }
}
