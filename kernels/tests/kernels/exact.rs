//! `f64` numbers that remember how they were computed, so that a plain loop also gives its gradients.

use std::cell::RefCell;
use std::iter::Sum;
use std::ops::{Add, Div, Mul, Sub};

#[derive(Clone, Copy)]
pub(crate) struct Exact {
    pub(crate) value: f64,
    index: usize,
}

/// How a number depends on an earlier one.
#[derive(Clone, Copy)]
struct Edge {
    parent: usize,
    slope: f64,
}

thread_local! {
    static EDGES: RefCell<Vec<[Edge; 2]>> = const { RefCell::new(Vec::new()) };
}

impl Exact {
    pub(crate) fn new(value: f64) -> Self {
        Self::record(value, [Edge { parent: 0, slope: 0.0 }; 2])
    }

    pub(crate) fn exp(self) -> Self {
        self.map(self.value.exp(), self.value.exp())
    }

    pub(crate) fn ln(self) -> Self {
        self.map(self.value.ln(), 1.0 / self.value)
    }

    pub(crate) fn sqrt(self) -> Self {
        self.map(self.value.sqrt(), 0.5 / self.value.sqrt())
    }

    pub(crate) fn tanh(self) -> Self {
        self.map(self.value.tanh(), self.value.cosh().powi(-2))
    }

    /// The standard normal distribution, from its series.
    pub(crate) fn normal_cdf(self) -> Self {
        let x = self.value;
        let density = (-0.5 * x * x).exp() / std::f64::consts::TAU.sqrt();
        let mut term = x;
        let mut sum = 0.0;
        for odd in (3..400).step_by(2) {
            sum += term;
            term *= x * x / f64::from(odd);
        }
        self.map(0.5 + density * sum, density)
    }

    /// Its derivative by each of `leaves`. All numbers are forgotten afterwards.
    pub(crate) fn gradients(self, leaves: &[&[Self]]) -> Vec<Vec<f64>> {
        let edges = EDGES.take();
        let mut gradients = vec![0.0; edges.len()];
        gradients[self.index] = 1.0;
        for (index, pair) in edges.iter().enumerate().rev() {
            for Edge { parent, slope } in pair {
                gradients[*parent] += slope * gradients[index];
            }
        }
        leaves.iter().map(|leaves| leaves.iter().map(|it| gradients[it.index]).collect()).collect()
    }

    fn map(self, value: f64, slope: f64) -> Self {
        self.join(self, value, [slope, 0.0])
    }

    fn join(self, other: Self, value: f64, [own, others]: [f64; 2]) -> Self {
        let own = Edge { parent: self.index, slope: own };
        Self::record(value, [own, Edge { parent: other.index, slope: others }])
    }

    fn record(value: f64, pair: [Edge; 2]) -> Self {
        EDGES.with_borrow_mut(|edges| {
            edges.push(pair);
            Self { value, index: edges.len() - 1 }
        })
    }
}

impl From<f64> for Exact {
    fn from(value: f64) -> Self {
        Self::new(value)
    }
}

impl<T: Into<Self>> Add<T> for Exact {
    type Output = Self;

    fn add(self, other: T) -> Self {
        let other = other.into();
        self.join(other, self.value + other.value, [1.0, 1.0])
    }
}

impl<T: Into<Self>> Sub<T> for Exact {
    type Output = Self;

    fn sub(self, other: T) -> Self {
        let other = other.into();
        self.join(other, self.value - other.value, [1.0, -1.0])
    }
}

impl<T: Into<Self>> Mul<T> for Exact {
    type Output = Self;

    fn mul(self, other: T) -> Self {
        let other = other.into();
        self.join(other, self.value * other.value, [other.value, self.value])
    }
}

impl<T: Into<Self>> Div<T> for Exact {
    type Output = Self;

    fn div(self, other: T) -> Self {
        let other = other.into();
        let ratio = self.value / other.value;
        self.join(other, ratio, [1.0 / other.value, -ratio / other.value])
    }
}

impl Sum for Exact {
    fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
        terms.fold(Self::new(0.0), |sum, term| sum + term)
    }
}

pub(crate) fn dot(left: &[Exact], right: &[Exact]) -> Exact {
    left.iter().zip(right).map(|(&left, &right)| left * right).sum()
}

pub(crate) fn log_sum_exp(values: &[Exact]) -> Exact {
    let largest = values.iter().map(|it| it.value).fold(f64::MIN, f64::max);
    values.iter().map(|&value| (value - largest).exp()).sum::<Exact>().ln() + largest
}
