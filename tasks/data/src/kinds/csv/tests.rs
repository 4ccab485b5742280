use burn::tensor::Device;
use manynode_train::Dataset;
use proptest::prelude::*;

use super::*;
use crate::batches::Targets;

const CLEAN: &str = "width,weight kg,label\n1.5,-2,Äpfel\n0.25,1200.5,梨\n3,4e-1,Äpfel\n";

/// The inputs, classes and labels that a file gives.
fn read_with(
    bytes: &[u8],
    change: impl Fn(&mut CsvConfig),
) -> Result<(Vec<f32>, Vec<i64>, Vec<String>)> {
    let mut config =
        CsvConfig { validation: Validation::Fraction(0.0), ..CsvConfig::new("table.csv") };
    change(&mut config);
    let loaded = config.load_bytes(bytes, Scaling::None, &Device::flex())?;
    let batch = loaded.train.batch(&Vec::from_iter(0..loaded.train.examples()), &Device::flex());
    let Targets::Classes(classes) = batch.targets else { panic!("no classes") };
    Ok((
        batch.inputs.try_into_vec_as().unwrap(),
        classes.try_into_vec_as().unwrap(),
        loaded.schema.labels,
    ))
}

fn read(text: &str) -> Result<(Vec<f32>, Vec<i64>, Vec<String>)> {
    read_with(text.as_bytes(), |_| ())
}

#[test]
fn every_way_of_saving_gives_the_clean_files_result() {
    let expected = (
        vec![1.5, -2.0, 0.25, 1200.5, 3.0, 0.4],
        vec![0, 1, 0],
        vec!["Äpfel".to_owned(), "梨".to_owned()],
    );
    let european = CLEAN.replace(',', ";").replace('.', ",");
    let texts = [
        CLEAN.to_owned(),
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', " | "),
        CLEAN.replace(',', ";"),
        european.replace("1200", "1.200"),
        european.replace("1200", "1\u{a0}200").replace("-2", "\u{2212}2"),
        european.replace(';', "\t"),
        format!("sep=;\n{european}"),
        CLEAN.replace("1200.5", "\"1,200.5\""),
        CLEAN.lines().map(|line| format!("\"{}\"\n", line.replace(',', "\", \""))).collect(),
        CLEAN.replace("label", " LABEL "),
        format!("Fruit, as weighed\n\nMeasured by the shop,,\n{}", CLEAN.replace('\n', "\n,,\n\n")),
        CLEAN.replace('\n', ",,\n"),
        CLEAN
            .lines()
            .zip(["", "0", "1", "2"])
            .map(|(line, index)| format!("{index},{line}\n"))
            .collect(),
        CLEAN.trim_end().to_owned(),
        CLEAN.replace(" kg", "").replace(',', " "),
        CLEAN.replace("weight kg", "\"weight kg\"").replace(',', "   ").replace('\n', " \n  "),
        format!("# {}", european.replace(" kg", "").replace(';', " ")),
    ];
    let utf16 =
        |text: &str, to_bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(to_bytes).collect();
    let encoded = [utf16(&texts[1], u16::to_le_bytes), utf16(&texts[1], u16::to_be_bytes)];
    for bytes in texts.clone().map(String::into_bytes).into_iter().chain(encoded) {
        for target in [vec![], vec!["Label".to_owned()]] {
            let result = read_with(&bytes, |config| config.target.clone_from(&target));
            assert_eq!(
                result.map_err(|it| it.to_string()),
                Ok(expected.clone()),
                "{}",
                String::from_utf8_lossy(&bytes)
            );
        }
    }
}

#[test]
fn excels_western_encoding_is_read_and_others_must_be_named() {
    let table = |label: &str| format!("a;y\n1;{label}\n2;0 other\n");
    for label in ["Äpfel", "µg/m³ °C", "£5", "Tromsø", "Côte d’Ivoire"] {
        let bytes = encoding_rs::WINDOWS_1252.encode(&table(label)).0.into_owned();
        assert_eq!(read_with(&bytes, |_| ()).unwrap().2[1], label);
    }
    for (encoding, label) in
        [(encoding_rs::WINDOWS_1251, "яблоко и груша"), (encoding_rs::SHIFT_JIS, "りんごと梨")]
    {
        let bytes = encoding.encode(&table(label)).0.into_owned();
        let error = read_with(&bytes, |_| ()).unwrap_err().to_string();
        assert!(error.contains(encoding.name()) && error.contains("`data.encoding`"), "{error}");
        let named = read_with(&bytes, |config| config.encoding = Some(Encoding(encoding)));
        assert_eq!(named.unwrap().2[1], label);
    }
    let unmarked = Vec::from_iter(table("b").encode_utf16().flat_map(u16::to_le_bytes));
    let error = read_with(&unmarked, |_| ()).unwrap_err().to_string();
    assert!(error.contains("line 1 is not UTF-8") && error.contains("`data.encoding`"), "{error}");
}

#[test]
fn what_cannot_be_read_is_named_with_its_place() {
    let cases = [
        ("a,b,y\n1,2,p\n\n3,two,q\n", "line 4, column 2 (`b`): `two` is not a number"),
        ("a,b,y\r\n1,2,p\r\n3,inf,q\r\n", "line 3, column 2 (`b`): `inf` is not a number"),
        ("a,b,y\n1,NaN,p\n3,,q\n", "`b` is missing in every training row"),
        ("a,b,y\n1,$2,p\n3,$4,q\n", "`$2` is not a number"),
        (
            "a,b,y\nred,2,p\nred,4,q\nTotal,6,p\n",
            "line 4, column 1 (`a`): remove the row of totals",
        ),
        ("39,red,p\n50,red,q\n38,blue,p\n", "line 1 holds data where the header should be"),
        ("a,b,y\n1,5%,p\n3,4,q\n", "`5%` is not a number"),
        ("a,b,y\n1,1e39,p\n3,4,q\n", "too large"),
        ("a,b,y\n1,2,p\n3,4,\n5,6,q\n", "line 3, column 3 (`y`): the label is empty"),
        ("a,b,y\n1,2,p\n3,4,NA\n", "missing label"),
        ("a,b,y\n1,2,p\n3,4\n5,6,q\n", "line 3 has 2 cells, and the header has 3"),
        ("a,b,y\n1,2,p\n3,4,5,q\n5,6,q\n", "line 3 has 4 cells"),
        ("a,b,y\n1,2,p\n3,4,\"q\n5,6,q\n", "is a quote left open"),
        ("a;b;y\n1,234;2;p\n3;4;q\n", "line 2, column 1 (`a`): `1,234` may be 1234 or 1.234"),
        ("a;b;y\n1.234;2;p\n3;4;q\n", "set `data.decimal`"),
        ("a;b;y\n1,5;2;p\n3;4.5;q\n", "`4.5` does not have a decimal comma"),
        ("1,2,p\n3,4,q\n", "line 1 holds numbers where the header should be"),
        ("a,y\n1,p\n2,q\n3,Total\n", "row of totals"),
        ("a,y\n1,0.5\n2,0.7\n3,1.1\n", "data.task = \"regression\""),
        ("a,y\n1,p\n2,p\n", "every row has the label `p`"),
        ("a,y\n", "a header but no rows"),
        ("", "is empty"),
    ];
    for (text, expected) in cases {
        let message = read(text).unwrap_err().to_string();
        assert!(
            message.starts_with("table.csv: ") && message.contains(expected),
            "{text:?}: {message}"
        );
    }
    let misspelt = read_with(CLEAN.as_bytes(), |config| config.target = vec!["lable".into()]);
    assert!(misspelt.unwrap_err().to_string().contains("the nearest is `label`"));
}

#[test]
fn settings_settle_what_the_file_leaves_open() {
    let marked =
        |decimal| read_with(b"a;y\n1,234;p\n3;q\n", |config| config.decimal = decimal).unwrap().0;
    assert_eq!(
        [marked(DecimalMark::Comma), marked(DecimalMark::Point)],
        [[1.234, 3.0], [1234.0, 3.0]]
    );
    let ignoring =
        read_with(b"id,a,y\nx1,1,p\nx2,2,q\n", |config| config.ignore = vec!["id".into()]);
    assert_eq!(ignoring.unwrap().0, [1.0, 2.0]);
}

#[test]
fn numeric_labels_are_sorted_as_numbers_however_they_are_written() {
    let (_, classes, labels) = read("a,y\n1,10\n2,2.0\n3,2\n4,-1\n").unwrap();
    assert_eq!((classes, labels), (vec![2, 1, 1, 0], ["-1", "2", "10"].map(String::from).to_vec()));
}

#[test]
fn inputs_are_standardised_by_the_training_rows_alone() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("other.csv"), "y,b,a\nq,7,100\n").unwrap();
    let config = CsvConfig {
        validation: Validation::File(folder.path().join("other.csv")),
        ..CsvConfig::new("table.csv")
    };
    let loaded =
        config.load_bytes(b"a,b,y\n0,5,p\n4,5,q\n", Scaling::EachColumn, &Device::flex()).unwrap();
    let inputs: Vec<f32> =
        loaded.validation.unwrap().batch(&[0], &Device::flex()).inputs.try_into_vec_as().unwrap();
    assert_eq!(inputs, [49.0, 2.0]);
}

#[test]
fn booleans_categories_and_missing_cells_become_numbers() {
    let text = "wet,colour,size,y\nTRUE,red,1,p\nno,e\u{301}cru,NA,q\n,\u{e9}cru,2,p\nyes,,6,q\n";
    let expected = [
        [1.0, 1.0, 0.0, 1.0],
        [0.0, 0.0, 1.0, 3.0],
        [2.0 / 3.0, 0.0, 1.0, 2.0],
        [1.0, 0.0, 0.0, 6.0],
    ];
    assert_eq!(read(text).unwrap().0, expected.as_flattened());
}

#[test]
fn a_validation_file_is_encoded_by_the_training_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("other.csv");
    std::fs::write(&path, "size,colour,y\n?,red,p\n100,green,q\n").unwrap();
    let config = CsvConfig { validation: Validation::File(path), ..CsvConfig::new("table.csv") };
    let text = b"colour,size,y\nblue,2,p\nred,4,q\n";
    let loaded = config.load_bytes(text, Scaling::None, &Device::flex()).unwrap();
    assert_eq!(loaded.schema.features, ["colour=blue", "colour=red", "size"]);
    assert!(loaded.notes.iter().any(|note| note.contains("not in the training file")));
    let batch = loaded.validation.unwrap().batch(&[0, 1], &Device::flex());
    assert_eq!(batch.inputs.try_into_vec_as::<f32>().unwrap(), [0.0, 1.0, 3.0, 0.0, 0.0, 100.0]);
}

#[test]
fn free_text_and_measurements_are_categories_only_if_listed() {
    let table =
        |row: fn(usize) -> String| String::from("a,y\n") + &String::from_iter((0..300).map(row));
    let cases = [
        (
            table(|at| format!("name {},{}\n", at / 3 * 2 + at % 2, at % 2)),
            "a",
            "do not look like categories",
        ),
        (table(|at| format!("{} kg,{}\n", at % 30, at % 2)), "a", "do not look like categories"),
        (table(|at| format!("{},{}.5\n", at % 7, at % 30)), "y", "data.task"),
        (
            table(|at| format!("{},{}00\n", at % 7, if at < 260 { at / 5 } else { at })),
            "y",
            "data.task",
        ),
    ];
    for (text, column, expected) in cases {
        let message = read(&text).map(|_| ()).unwrap_err().to_string();
        assert!(message.contains(expected) && message.contains("`data.categorical`"), "{message}");
        read_with(text.as_bytes(), |config| config.categorical = Some(vec![column.into()]))
            .unwrap();
    }
    let many_classes = table(|at| format!("{},{}\n", at % 7, at % 100));
    assert_eq!(read(&many_classes).unwrap().2.len(), 100);
}

#[test]
fn a_header_of_numbers_is_told_from_data() {
    let read = |text: &str, target: &str, header| {
        let change = |config: &mut CsvConfig| {
            config.target = vec![target.into()];
            config.header = header;
        };
        read_with(text.as_bytes(), change).map(|(inputs, ..)| inputs).map_err(|it| it.to_string())
    };
    let rows = "2,9,1\n5,7,2\n";
    assert_eq!(read(&format!("0,1,2\n{rows}"), "2", None).unwrap(), [2.0, 9.0, 5.0, 7.0]);
    assert_eq!(read(&format!("400,450,500\n{rows}"), "500", None).unwrap().len(), 4);
    let headerless = format!("4,8,1\n{rows}");
    assert!(read(&headerless, "1", None).unwrap_err().contains("`data.header = false`"));
    assert_eq!(read(&headerless, "1", Some(true)).unwrap().len(), 4);
    assert_eq!(read(&headerless, "3", Some(false)).unwrap(), [4.0, 8.0, 2.0, 9.0, 5.0, 7.0]);
}

proptest! {
    #[test]
    fn any_table_is_read_back_exactly(
        rows in prop::collection::vec(prop::array::uniform3(prop::num::f32::NORMAL | prop::num::f32::ZERO), 1..20),
        (delimiter, mark) in prop::sample::select(&[(",", "."), (";", "."), (";", ","), ("\t", ","), ("|", ".")][..]),
        ending in prop::sample::select(&["\n", "\r\n", "\n\n"][..]),
        (quote, space) in (prop::sample::select(&["", "\""][..]), prop::sample::select(&["", " "][..])),
    ) {
        let rows = [&[[0.5; 3]], &rows[..]].concat();
        let line = |cells: Vec<String>| {
            let cells: Vec<_> = cells.iter().map(|cell| format!("{quote}{}{quote}{space}", cell.replace('.', mark))).collect();
            cells.join(delimiter) + ending
        };
        let mut text = line(["a", "b", "c", "y"].map(String::from).into());
        for (index, row) in rows.iter().enumerate() {
            text += &line(row.iter().map(f32::to_string).chain([["p", "q"][index % 2].into()]).collect());
        }
        prop_assert_eq!(read(&text).unwrap().0, rows.concat());
    }

    #[test]
    fn no_text_makes_the_reader_panic(text in "([0-9a,;.\"\t\r\n é\u{feff}-]|\\PC){0,80}", bytes: Vec<u8>) {
        for outcome in [read(&text), read_with(&bytes, |_| ())] {
            match outcome {
                Ok((inputs, ..)) => prop_assert!(inputs.iter().all(|value| value.is_finite())),
                Err(error) => prop_assert!(error.is_bad_input()),
            }
        }
    }
}

#[test]
fn codes_stay_apart_and_accents_are_composed() {
    let labels = read("a,y\n1,1.1\n2,1.10\n3,01\n4,1\n5,e\u{301}\n6,\u{e9}\n").unwrap().2;
    assert_eq!(labels, ["01", "1", "1.1", "1.10", "\u{e9}"]);
}

#[test]
fn an_ignored_column_hides_neither_rows_nor_the_header() {
    let read =
        |text: &str| read_with(text.as_bytes(), |config| config.ignore = vec!["note".into()]);
    assert_eq!(read("a,y,note\n1,p,\n2,q,ripe\n3,p,\n4,q,\n").unwrap().0, [1.0, 2.0, 3.0, 4.0]);
    let faults = [
        ("a,y,note\n1,p,x\n2,q,\"big\n3,p,x\n", "is a quote left open"),
        ("note,a,y\nx,1,p\nx,2,q\nTotal,3,p\n", "line 4"),
    ];
    for (text, expected) in faults {
        assert!(read(text).unwrap_err().to_string().contains(expected), "{text}");
    }
}

#[test]
fn small_differences_between_large_numbers_survive_standardising() {
    let config = CsvConfig { validation: Validation::Fraction(0.0), ..CsvConfig::new("table.csv") };
    let loaded = config
        .load_bytes(b"time,y\n1700000000,p\n1700000002,q\n", Scaling::EachColumn, &Device::flex())
        .unwrap();
    let inputs: Vec<f32> =
        loaded.train.batch(&[0, 1], &Device::flex()).inputs.try_into_vec_as().unwrap();
    assert_eq!((inputs, loaded.schema.mean), (vec![-1.0, 1.0], vec![1_700_000_001.0]));
}
