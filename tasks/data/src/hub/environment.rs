//! The environment variables of Hugging Face's own tools.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

/// The first of these that is set and not empty.
pub(super) fn variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| env::var(name).ok().filter(|value| !value.trim().is_empty()))
}

/// The same for a path, in which `~` and `$NAME` are expanded as those tools do it.
pub(super) fn path(names: &[&str]) -> Option<PathBuf> {
    let value = PathBuf::from(variable(names)?);
    let in_home = || Some(env::home_dir()?.join(value.strip_prefix("~").ok()?));
    let expanded = |part: &OsStr| {
        let name = part.to_str().and_then(|part| part.strip_prefix('$'));
        name.and_then(|name| env::var_os(name.trim_matches(['{', '}']))).unwrap_or(part.into())
    };
    Some(Path::iter(in_home().as_ref().unwrap_or(&value)).map(expanded).collect())
}

/// The first of these switches that is on.
pub(super) fn switch(names: &[&'static str]) -> Option<&'static str> {
    let is_on = |value: String| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str());
    names.iter().copied().find(|name| variable(&[name]).is_some_and(is_on))
}

pub(super) fn home() -> Option<PathBuf> {
    let user_cache = || path(&["XDG_CACHE_HOME"]).or_else(|| Some(env::home_dir()?.join(".cache")));
    path(&["HF_HOME"]).or_else(|| Some(user_cache()?.join("huggingface")))
}

/// Where those tools keep what they download.
pub(super) fn cache() -> Option<PathBuf> {
    path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).or_else(|| Some(home()?.join("hub")))
}

/// The variable that forbids downloads, if one does.
pub(super) fn offline_switch() -> Option<&'static str> {
    switch(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
}
