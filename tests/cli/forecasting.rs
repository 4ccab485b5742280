//! `forecast`, from tables and from folders of runs.

use manynode::prelude::Device;
use manynode_testkit::{Test, tests};

use crate::sandbox::{Sandbox, utf16};

pub(crate) fn tests() -> Vec<Test> {
    tests![Cpu:
        a_table_gives_one_forecast_however_it_was_saved,
        a_table_that_cannot_support_a_forecast_is_refused,
        a_table_that_is_probably_misread_gets_a_warning,
        a_folder_of_runs_has_a_forecast_for_each_variant,
        the_plot_has_a_band_for_each_strategy_and_a_mark_for_each_size,
    ]
}

const TABLE: &str = "strategy,params,loss\nslow,1e6,4.8\nslow,2e6,4.44\nslow,4e6,4.14\n\
    ddp,1e6,4.0\nddp,2e6,3.7\nddp,4e6,3.45\n";

fn a_table_gives_one_forecast_however_it_was_saved(_: &Device) {
    let sandbox = Sandbox::new();
    sandbox.write("plain.csv", TABLE);
    let expected = sandbox.json("forecast plain.csv --params 8M");
    let figure = |name: &str| expected[0][name].as_f64().unwrap();
    assert_eq!([&expected[0]["strategy"], &expected[1]["strategy"]], ["ddp", "slow"]);
    assert!(figure("loss_low") < figure("loss") && figure("loss") < figure("loss_high"));
    assert!((figure("loss") - 3.24).abs() < 0.02, "{expected}");

    let spreadsheet = TABLE.replace(',', ";").replace('.', ",").replace('\n', "\r\n");
    let spreadsheet = format!("\u{feff}{}", spreadsheet.replace("loss", "Loss"));
    let with_steps = TABLE.replace('\n', ",100\n").replacen("100", "step", 1);
    let with_failures = format!("{TABLE}slow,8e6,\nrare,1e6,3.9\n");
    let as_in_papers = TABLE.replace("1e6", "1M").replace("2e6", "0.002 B").replace("4e6", "4000k");
    let with_thousands = TABLE.replace("1e6", "\"1,000,000\"").replace("2e6", "2_000_000");
    // Any of these losses could be a thousand times as large.
    let with_three_digits = "params;loss;strategy\n1000000;4,800;slow\n2.000.000;4,440;slow\n4M;4,140;slow\n\
        1M;4,000;ddp\n2M;3,700;ddp\n4M;3,450;ddp\n8M;NaN;ddp\n8M;-;slow\n";
    for saved in [&as_in_papers, &with_thousands, with_three_digits] {
        sandbox.write("saved.csv", saved);
        assert_eq!(sandbox.json("forecast saved.csv --params 8M"), expected, "{saved}");
    }
    for saved in [utf16(&spreadsheet, u16::to_le_bytes), with_steps.into(), with_failures.into()] {
        sandbox.write("saved.csv", saved);
        assert_eq!(sandbox.json("forecast saved.csv --params 8M"), expected);
    }
    let warnings = sandbox.stderr("forecast saved.csv");
    assert!(warnings.contains("line 8") && warnings.contains("`rare` is left out"), "{warnings}");

    assert!(sandbox.output("forecast plain.csv --params 8M").contains("ddp has the lowest loss"));
    sandbox
        .write("close.csv", "strategy,params,loss\nclose,1e6,4.01\nclose,2e6,3.7\nclose,4e6,3.45");
    assert!(sandbox.output("forecast plain.csv close.csv").contains("too close to call"));
}

fn a_table_that_cannot_support_a_forecast_is_refused(_: &Device) {
    let sandbox = Sandbox::new();
    for (table, options, expected) in [
        (TABLE.replace("4e6", "2e6"), "", "3 sizes or more, not 2"),
        (TABLE.replace("3.7", "-3.7"), "", "line 6"),
        (TABLE.replace("2e6", "\"2,000M\""), "", "line 3: `params` must be a count such as 35M"),
        (TABLE.replace("1e6", "0.035"), "", "not `0.035`"),
        ("params,tokens,loss\n1M,20M,4\n2M,,3\n".into(), "", "line 3: `tokens` is missing"),
        (TABLE.replace("loss", "val_loss"), "", "`val_loss`"),
        ("params,ddp,slow\n1e6,4.0,4.8\n".into(), "", "a row for each run"),
        (TABLE.replace('\n', ",100\n").replacen("100", "seeds", 1), "", "none named `seed`"),
        (TABLE.into(), "--baseline diloco", "`slow`, `ddp`"),
        (TABLE.into(), "--tokens 1B", "the runs have none"),
    ] {
        sandbox.write("bad.csv", table);
        sandbox.assert_fails(&format!("forecast bad.csv {options}"), 2, &[expected]);
    }
}

fn a_table_that_is_probably_misread_gets_a_warning(_: &Device) {
    let sandbox = Sandbox::new();
    let warnings = |table: &str| {
        sandbox.write("losses.csv", table);
        sandbox.stderr("forecast losses.csv")
    };
    let seeded = TABLE.replace('\n', ",0\n").replacen(",0", ",seed", 1);
    assert_eq!(warnings(&seeded), "");
    assert!(warnings(&seeded.replace("e6", "")).contains("in millions"));
    assert!(warnings(&seeded.replace("slow", "ddp")).contains("one size and seed of `ddp`"));
}

fn a_folder_of_runs_has_a_forecast_for_each_variant(_: &Device) {
    let sandbox = Sandbox::new();
    let mut table = String::from("strategy,params,loss\n");
    for (width, rate) in [(4, 0.02), (8, 0.01), (16, 0.005)] {
        for nodes in [1, 2] {
            let folder = format!("ladder/{width}-{nodes}");
            sandbox.output(&format!(
                "train --strategy ddp --steps 3 --nodes {nodes} model.hidden=[{width}] optimizer.lr={rate} --out {folder}"
            ));
            let summary = sandbox.read_json(&format!("{folder}/summary.json"));
            table += &format!("ddp nodes={nodes},{},{}\n", summary["params"], summary["val_loss"]);
        }
    }
    sandbox.write("table.csv", table);
    assert_eq!(sandbox.output("forecast ladder"), sandbox.output("forecast table.csv"));
    sandbox.assert_fails("forecast ladder/4-1 ladder/8-1", 2, &["3 sizes or more, not 2"]);
}

fn the_plot_has_a_band_for_each_strategy_and_a_mark_for_each_size(_: &Device) {
    let sandbox = Sandbox::new();
    sandbox.write("losses.csv", TABLE);
    sandbox.output("forecast losses.csv --plot fit.svg");
    let plot = sandbox.text("fit.svg");
    assert_eq!(plot.matches("opacity=\"0.2\"").count(), 2, "{plot}");
    // The best strategy's markers are circles, and the legend has one more.
    assert_eq!(plot.matches("<circle").count(), 3 + 1, "{plot}");

    sandbox.assert_fails("forecast losses.csv --plot fit.svg", 2, &["exists already"]);
    sandbox.assert_fails("forecast losses.csv --plot losses.csv --overwrite", 2, &[".svg"]);
    sandbox.output("forecast losses.csv --params 1B --plot fit.svg --overwrite");
    assert_ne!(sandbox.text("fit.svg"), plot);
}
