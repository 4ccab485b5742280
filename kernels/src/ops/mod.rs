//! One file for each operation, with its CPU version and its CubeCL kernel side by side.

pub(crate) mod activation;
pub(crate) mod arithmetic;
pub(crate) mod column_sums;
mod combine;
pub(crate) mod compress;
mod dct;
pub(crate) mod dropout;
pub(crate) mod fold;
pub(crate) mod guard;
pub(crate) mod mask;
pub(crate) mod newton_schulz;
pub(crate) mod noise;
mod norm;
pub(crate) mod optimizer;
pub(crate) mod outer;
pub(crate) mod product;
pub(crate) mod quantise;
pub(crate) mod reduce;
pub(crate) mod reduction;
mod rescale;
pub(crate) mod scale;
pub(crate) mod tiling;
pub(crate) mod transpose;
pub(crate) mod trimmed_mean;
