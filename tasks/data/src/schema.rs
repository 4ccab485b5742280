use serde::{Deserialize, Serialize};

use crate::batches::TargetScale;
use crate::rules::StartOfText;

/// What a model's inputs and outputs mean. It is saved with the model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Schema {
    /// The number of values in a row of inputs; 0 for tokens.
    pub inputs: usize,
    /// The number of classes, of values to predict, or of different tokens.
    pub outputs: usize,
    /// The channels, height and width, if a row is an image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<[usize; 3]>,
    /// The names of the input columns.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub features: Vec<String>,
    /// The names of the predicted columns.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub targets: Vec<String>,
    /// The label of each class.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<String>,
    /// The character of each token.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub vocabulary: Vec<char>,
    /// For tokens that are not characters: `bytes`, or the checksum of a `tokenizer.json`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokenizer: Option<String>,
    /// The token that follows each document.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end_of_text: Option<u32>,
    /// What comes before each document.
    #[serde(skip_serializing_if = "StartOfText::is_auto")]
    pub start_of_text: StartOfText,
    /// The model sees `(value - mean) / deviation`: one for each input, or one for all.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mean: Vec<f64>,
    /// See `mean`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub deviation: Vec<f64>,
    /// How the values to predict are standardised while the model trains. A saved model has no need of it.
    #[serde(skip)]
    pub target_scale: Option<TargetScale>,
}
