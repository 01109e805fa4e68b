//! The provider's options.

use std::str::FromStr;

use ort_sys::OrtSessionOptions;
use unstall::{Device, Options, Profile};

use crate::factory::NAME;
use crate::ort::{Error, Owned, Result, api, get, read_pairs};

const NAMES: &str = "precision, keep_fp32, profile, dim, cap, cuda_graph, tune, cache, threads, seed";

pub struct Settings {
    pub device: Device,
    /// With no ranges.
    pub open: Options,
    /// With the ranges, if any were given.
    pub ranged: Option<Options>,
    /// The nodes to keep in fp32. Each part's options get those that it has.
    pub kept: Vec<String>,
}

impl Settings {
    /// onnxruntime keeps a provider's options among the session's, under a prefix.
    pub fn read(session: &OrtSessionOptions, device: Device) -> Result<Self> {
        let entries = get!(GetSessionOptionsConfigEntries(session))?;
        // SAFETY: they have just been made.
        let entries = unsafe { Owned::new(entries, api().ReleaseKeyValuePairs) };
        let (prefix, mut pairs) = (format!("ep.{}.", NAME.to_string_lossy().to_lowercase()), read_pairs(entries.get()));
        // Ranges that are given by name go on top of a file's.
        pairs.sort_by_key(|(key, _)| !key.ends_with("profile"));

        let (mut open, mut profile, mut kept) = (Options::new().device(device), None, Vec::new());
        for (name, value) in pairs.iter().filter_map(|(key, value)| Some((key.strip_prefix(&prefix)?, value.trim()))) {
            let items = || value.split(',').map(str::trim).filter(|item| !item.is_empty());
            match name {
                "precision" => open = open.precision(value.parse()?),
                "keep_fp32" => kept = items().map(String::from).collect(),
                "profile" => profile = Some(Profile::from_file(value)?),
                "dim" => profile = Some(items().try_fold(profile.unwrap_or_default(), Profile::parse_dim)?),
                "cap" => profile = Some(items().try_fold(profile.unwrap_or_default(), Profile::parse_cap)?),
                "cuda_graph" => open = open.cuda_graph(switch(name, value)?),
                "tune" => open = open.tune(switch(name, value)?),
                "cache" => open = open.cache(value),
                "threads" => open = open.threads(number::<u16>(name, value)?.into()),
                "seed" => open = open.seed(number(name, value)?),
                _ => return Err(Error::argument(format!("there is no option {name:?}; there are {NAMES}"))),
            }
        }
        Ok(Self { device, ranged: profile.map(|profile| open.clone().profile(profile)), open, kept })
    }
}

fn number<T: FromStr>(name: &str, value: &str) -> Result<T> {
    value.parse().map_err(|_| Error::argument(format!("option {name} is {value:?}; it takes a whole number")))
}

fn switch(name: &str, value: &str) -> Result<bool> {
    match value.to_lowercase().as_str() {
        "1" | "true" => Ok(true),
        "0" | "false" => Ok(false),
        _ => Err(Error::argument(format!("option {name} is {value:?}; it takes 1 or 0"))),
    }
}
