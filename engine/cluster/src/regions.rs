//! The links between ten regions of AWS, as measured in 2022.
//!
//! The figures are those of DS3Lab/DT-FM at `cda948f` (MIT), the code of arXiv 2206.01288. Each pair
//! stands once, with Mbit/s and the milliseconds of a round trip.

use super::Link;

const LINKS: &str = include_str!("regions.csv");

/// Each region's name, and its code at AWS.
const REGIONS: [[&str; 2]; 10] = [
    ["oregon", "us-west-2"],
    ["virginia", "us-east-1"],
    ["ohio", "us-east-2"],
    ["tokyo", "ap-northeast-1"],
    ["seoul", "ap-northeast-2"],
    ["singapore", "ap-southeast-1"],
    ["sydney", "ap-southeast-2"],
    ["london", "eu-west-2"],
    ["frankfurt", "eu-central-1"],
    ["ireland", "eu-west-1"],
];

pub(super) fn names() -> Vec<&'static str> {
    REGIONS.iter().map(|[name, _]| *name).collect()
}

/// The name of the region that has this name or code.
pub(super) fn find(given: &str) -> Option<&'static str> {
    let is_it = |names: &&[&str; 2]| names.iter().any(|it| it.eq_ignore_ascii_case(given.trim()));
    REGIONS.iter().find(is_it).map(|[name, _]| *name)
}

/// The link between two different regions.
pub(super) fn link(first: &str, second: &str) -> Option<Link> {
    LINKS.lines().find_map(|line| {
        let [from, to, mbit, round_trip_ms] = line.split(',').collect::<Vec<_>>()[..] else {
            return None;
        };
        if [from, to] != [first, second] && [to, from] != [first, second] {
            return None;
        }
        Some(Link {
            latency: round_trip_ms.parse::<f64>().ok()? / 2e3,
            bandwidth: mbit.parse::<f64>().ok()? * 125e3,
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pair_of_regions_has_a_link() {
        for first in names() {
            for second in names() {
                assert_eq!(link(first, second).is_some(), first != second, "{first}, {second}");
            }
        }
        assert_eq!(link("tokyo", "oregon"), Some(Link { latency: 0.048, bandwidth: 65.375e6 }));
    }
}
