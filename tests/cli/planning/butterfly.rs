//! The butterfly all-reduce, and the plan's choice of an algorithm.

use burn::tensor::Device;
use manynode_testkit::{Test, assert_close, tests};

use super::{assert_one_clock, figure};
use crate::sandbox::Sandbox;

pub(super) fn tests() -> Vec<Test> {
    tests![
        Cpu: the_butterfly_predicts_hivemind_across_continents,
        a_plan_takes_the_quickest_all_reduce_and_names_it,
        the_nodes_of_a_site_share_its_uplink,
        a_butterfly_has_one_clock_in_training_and_plans,
    ]
}

const RUNS: &str = include_str!("../../reference/clusters/hivemind-continents.csv");
const LINKS: &str = include_str!("../../reference/clusters/hivemind-links.csv");
const CONTINENTS: [&str; 4] = ["us", "eu", "asia", "australia"];

struct Run {
    /// The continent of each node.
    sites: Vec<usize>,
    sync_seconds: f64,
}

impl Run {
    fn parse(line: &str) -> Self {
        let cells: Vec<_> = line.split(',').collect();
        let nodes_in = |site: usize| vec![site; cells[3 + site].parse().unwrap()];
        Self { sites: (0..4).flat_map(nodes_in).collect(), sync_seconds: cells[7].parse().unwrap() }
    }
}

/// One column of the table of links, as a matrix in TOML.
fn matrix(column: usize, factor: f64, unit: &str) -> String {
    let entry = |from: &str, to: &str| {
        let mut links = LINKS.lines().map(|line| Vec::from_iter(line.split(',')));
        let link = links.find(|link| link[..2] == [from, to] || link[..2] == [to, from]);
        link.map_or("-".into(), |link| {
            format!("{} {unit}", link[column].parse::<f64>().unwrap() * factor)
        })
    };
    format!("{:?}", CONTINENTS.map(|from| CONTINENTS.map(|to| entry(from, to))))
}

fn the_butterfly_predicts_hivemind_across_continents(_: &Device) {
    let sandbox = Sandbox::new();
    let runs = RUNS.lines().skip(1).map(Run::parse);
    let (in_one_zone, across): (Vec<_>, Vec<_>) =
        runs.partition(|run| run.sites.iter().all(|&site| site == 0));
    let error = |Run { sites, sync_seconds }: &Run| {
        let nodes = sites.len();
        let overhead = in_one_zone.iter().find(|it| it.sites.len() == nodes).unwrap().sync_seconds;
        let settings = format!(
            "nodes = {nodes}\nsteps = 1\n[cluster]\nsites = {sites:?}\nsite_bandwidth = '6900 Mbit/s'\n\
             overhead = '{overhead} s'\nbandwidth_matrix = {}\nlatency_matrix = {}",
            matrix(2, 1.0, "Mbit/s"),
            matrix(3, 0.5, "ms"),
        );
        sandbox.write("run.toml", settings);
        // These have the bytes of 198e6 values in f16.
        let plan = &sandbox.json("plan run.toml --params 99e6 --strategy ddp")[0];
        assert_eq!(plan["all_reduce"], "butterfly");
        (figure(plan, "sync_seconds") / sync_seconds - 1.0).abs()
    };
    let mut errors: Vec<_> = across.iter().map(error).collect();
    errors.sort_by(f64::total_cmp);
    assert!(errors.len() == 5 && errors[2] <= 0.2, "{errors:?}");
}

fn a_plan_takes_the_quickest_all_reduce_and_names_it(_: &Device) {
    let sandbox = Sandbox::new();
    let line = "plan --params 1e9 --nodes 8 --strategy diloco";
    let plan = |settings: &str| sandbox.json(&format!("{line} {settings}"))[0].take();
    let regions = "cluster.regions=[tokyo,london,ohio,sydney]";
    let named = plan(&format!("{regions} cluster.all_reduce=butterfly"));
    assert_eq!(plan(regions), named);
    for algorithm in ["ring", "tree", "two-level"] {
        let other = plan(&format!("{regions} cluster.all_reduce={algorithm}"));
        assert_eq!(other["all_reduce"], algorithm);
        assert!(figure(&other, "hours") > figure(&named, "hours"), "{algorithm}");
    }
    let text = sandbox.output(&format!("{line} {regions}"));
    assert!(text.contains("is butterfly, which is quicker here than two-level"), "{text}");

    // A little less latency is no reason to differ from `train`.
    assert_eq!(plan("")["all_reduce"], "ring");
    assert_eq!(plan("cluster.sites=2")["all_reduce"], "two-level");

    // However many streams there are, they share the node's 100 Gbit/s.
    let crowd = format!("plan --params 1e9 --nodes 1000 --steps 1 --strategy ddp {regions}");
    let crowd = &sandbox.json(&format!("{crowd} cluster.site_latency=0s"))[0];
    assert!(figure(crowd, "sync_seconds") > 2.0 * 0.999 * 32.0 / 100.0);
    let flat =
        "plan --params 1e9 --nodes 1000 --steps 1 --strategy ddp cluster.preset=cross-region";
    let seconds = figure(&sandbox.json(flat)[0], "sync_seconds");
    assert_close("one network", &[seconds], &[2.0 * 0.05 + 2.0 * 0.999 * 32.0], 1e-9);
}

fn the_nodes_of_a_site_share_its_uplink(_: &Device) {
    let sandbox = Sandbox::new();
    // The model's 1 GB takes the uplink 8 s.
    let line = "plan --params 250e6 --nodes 8 --steps 1 cluster.regions=[tokyo,london] cluster.site_bandwidth=infB/s";
    let seconds = |settings: &str| {
        let links = "cluster.bandwidth_matrix=[[0,'10Gbit/s'],['10Gbit/s',0]] cluster.latency_matrix=[[0,'0s'],['0s',0]] \
            cluster.site_latency=0s cluster.site_uplink=1Gbit/s";
        figure(&sandbox.json(&format!("{line} {links} {settings}"))[0], "sync_seconds")
    };
    let times = [
        // Sixteen streams carry two slices each.
        "--strategy ddp cluster.all_reduce=butterfly",
        "--strategy ddp",
        "--strategy ddp cluster.all_reduce=ring cluster.sites=[0,1,0,1,0,1,0,1]",
        "--strategy gossip strategy.topology=ring cluster.sites=[0,1,0,1,0,1,0,1]",
        "--strategy parameter-server strategy.mode=sync",
    ];
    assert_close("seconds", &times.map(seconds), &[32.0, 8.0, 56.0, 64.0, 64.0], 1e-6);

    let text = |settings| sandbox.output(&format!("{line} --strategy ddp {settings}"));
    assert!(text("").contains("set `cluster.site_uplink`"));
    assert!(!text("cluster.site_uplink=1Gbit/s").contains("butterfly"));
    sandbox.assert_fails("train cluster.site_uplink=1Gbit/s", 2, &["`cluster.sites`"]);
}

fn a_butterfly_has_one_clock_in_training_and_plans(_: &Device) {
    let cluster = "cluster.regions=[tokyo,london] cluster.all_reduce=butterfly";
    assert_one_clock("--strategy ddp --steps 6", cluster);
}
