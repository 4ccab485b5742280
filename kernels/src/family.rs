//! The families of GPU kernels for products and attention, and the choice among them.
//!
//! Most cards have never run these kernels. So before a kernel for tensor cores gets its first work,
//! it must give the CPU's result on a small case. If it does not, the next family takes over.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{LazyLock, Mutex, PoisonError, RwLock};

use burn::tensor::Device;

use crate::fragments::Cores;
use crate::note::note;
use crate::{Precision, Result, hardware};

pub(crate) const VARIABLE: &str = "MANYNODE_KERNELS";

static FORCED: LazyLock<RwLock<Option<KernelFamily>>> =
    LazyLock::new(|| RwLock::new(KernelFamily::named_by_variable().ok().flatten()));

/// The instructions that a GPU multiplies with. The choice follows from the device, the precision
/// and the shapes, never from timing, so that a run repeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum KernelFamily {
    /// `wgmma` and the copy engine of NVIDIA's Hopper cards, in half precision.
    Hopper,
    /// `mma.sync` of NVIDIA's cards from Ampere on, in half precision.
    Mma,
    /// Any tensor cores, through CubeCL's portable interface.
    Fragments,
    /// No tensor cores.
    Plain,
}

impl KernelFamily {
    /// From the fastest to the slowest.
    pub const ALL: [Self; 4] = [Self::Hopper, Self::Mma, Self::Fragments, Self::Plain];

    /// What `MANYNODE_KERNELS` calls it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Hopper => "hopper",
            Self::Mma => "mma",
            Self::Fragments => "fragments",
            Self::Plain => "plain",
        }
    }

    /// What to call it in a report.
    pub fn description(self) -> &'static str {
        match self {
            Self::Hopper => "tensor cores, with Hopper's wgmma",
            Self::Mma => "tensor cores, with mma.sync",
            Self::Fragments => "tensor cores, in fragments",
            Self::Plain => "plain tiles, without tensor cores",
        }
    }

    /// Makes the whole process take this family wherever it can, and later ones elsewhere. Nothing
    /// is proved first, so that a check sees the family's own results. Returns the setting before.
    pub fn force(family: Option<Self>) -> Option<Self> {
        std::mem::replace(&mut FORCED.write().unwrap_or_else(PoisonError::into_inner), family)
    }

    /// What [`force`](Self::force) or `MANYNODE_KERNELS` has set.
    pub fn forced() -> Option<Self> {
        *FORCED.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// The error has a name that no family has.
    pub(crate) fn named_by_variable() -> std::result::Result<Option<Self>, String> {
        let Some(name) = std::env::var_os(VARIABLE).filter(|name| !name.is_empty()) else {
            return Ok(None);
        };
        let found = Self::ALL.into_iter().find(|family| name.eq_ignore_ascii_case(family.name()));
        found.map(Some).ok_or_else(|| name.to_string_lossy().escape_debug().to_string())
    }
}

/// A product or an attention. Its hash tells apart all that are compiled to different kernels.
pub(crate) trait Work: Hash {
    /// As a sentence names it.
    const NAME: &str;
    /// How one family does it.
    type Plan: Copy + Hash;

    fn precision(&self) -> Precision;

    /// None if the family cannot do it on `device`.
    fn plan(&self, family: KernelFamily, device: &Device) -> Option<Self::Plan>;

    /// Whether a small case, with the same kernels, gives what it does on the CPU.
    fn is_right(&self, plan: Self::Plan, device: &Device) -> Result<bool>;

    /// The plan of the fastest family that can do it, and does it right.
    fn choose(&self, device: &Device) -> Option<(KernelFamily, Self::Plan)> {
        let forced = KernelFamily::forced();
        let families = KernelFamily::ALL.into_iter().filter(|&it| Some(it) >= forced);
        let mut plans = families.filter_map(|family| Some((family, self.plan(family, device)?)));
        let (family, plan) = plans.find(|&(family, plan)| {
            forced.is_some() || family == KernelFamily::Plain || proves(self, family, plan, device)
        })?;
        let precision = self.precision();
        if family == KernelFamily::Plain && precision != Precision::F32 && forced != Some(family) {
            let has_f16 =
                precision != Precision::F16 && Cores::find(device, Precision::F16).is_some();
            let advice = if has_f16 { "; `f16` has them" } else { "" };
            let name = precision.name();
            note(format!("{} in `{name}` uses no tensor cores on this device{advice}", Self::NAME));
        }
        Some((family, plan))
    }
}

/// Each kernel is proved once for each kind of card.
fn proves<W: Work + ?Sized>(
    work: &W,
    family: KernelFamily,
    plan: W::Plan,
    device: &Device,
) -> bool {
    static VERDICTS: Mutex<BTreeMap<u64, bool>> = Mutex::new(BTreeMap::new());
    let verdicts = || VERDICTS.lock().unwrap_or_else(PoisonError::into_inner);
    let Some(properties) = hardware::properties(device) else { return false };
    let card = &properties.identity;
    let mut hasher = DefaultHasher::new();
    (W::NAME, work, plan, &card.name, &card.fingerprint).hash(&mut hasher);
    if let Some(&verdict) = verdicts().get(&hasher.finish()) {
        return verdict;
    }
    let fault = match work.is_right(plan, device) {
        Ok(true) => None,
        Ok(false) => Some("a wrong result".into()),
        Err(error) => Some(format!("an error ({error:.200})", error = error.to_string())),
    };
    if let Some(fault) = &fault {
        // Some errors leave a card unusable for the rest of the process.
        note(format!(
            "{} in `{}` gives {fault} with the kernels `{}` on {}, so the next family is taken; {VARIABLE} can name that from the start",
            W::NAME,
            work.precision().name(),
            family.name(),
            card.name,
        ));
    }
    verdicts().insert(hasher.finish(), fault.is_none());
    fault.is_none()
}
