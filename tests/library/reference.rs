//! Reads the files in `tests/reference`.

use serde_json::Value;

pub(crate) fn read(name: &str) -> Value {
    let path = format!("{}/tests/reference/{name}.json", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

pub(crate) fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

pub(crate) fn number(value: &Value) -> f64 {
    if value == "inf" { f64::INFINITY } else { value.as_f64().unwrap() }
}

/// The numbers in a value, however deeply they are nested.
pub(crate) fn numbers(value: &Value) -> Vec<f64> {
    value
        .as_array()
        .map_or_else(|| vec![number(value)], |items| items.iter().flat_map(numbers).collect())
}

pub(crate) fn floats(value: &Value) -> Vec<f32> {
    numbers(value).into_iter().map(|number| number as f32).collect()
}

pub(crate) fn matrix(value: &Value) -> Vec<Vec<f64>> {
    list(value).iter().map(numbers).collect()
}

/// Fails unless every value is within `tolerance` times max(1, |expected|).
#[track_caller]
pub(crate) fn assert_matches<A: Copy + Into<f64>>(
    what: &str,
    actual: &[A],
    expected: &Value,
    tolerance: f64,
) {
    let actual = Vec::from_iter(actual.iter().map(|&it| it.into()));
    let expected = numbers(expected);
    let is_close = |(&a, &e): (&f64, &f64)| {
        a == e || (e.is_finite() && (a - e).abs() <= tolerance * e.abs().max(1.0))
    };
    assert!(
        actual.len() == expected.len() && actual.iter().zip(&expected).all(is_close),
        "{what}: {actual:?}, not {expected:?}"
    );
}

pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
