//! Puts egress's plugin at the end of the node's CNI chain, keeps it there, and takes it away again.

use super::{NODE_ROOT, STATE_DIRECTORY};
use anyhow::{Context, Result, ensure};
use egress_ipc::cni::{ANNOTATIONS, PLUGIN, VERSIONS};
use egress_sys as sys;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

/// Where the chart mounts the node's directories.
const CONFIGS: &str = "/host/cni/conf";
const PROGRAMS: &str = "/host/cni/bin";
/// In the image, it has the `egress` binary with its loader and libraries, so that the node's own do not matter.
const BUNDLE: &str = "/usr/share/egress/cni";
const LAUNCHER: &str =
    "#!/bin/sh\nexec \"$0.d/ld.so\" --library-path \"$0.d\" \"$0.d/egress\" internal cni\n";
const INTERVAL: Duration = Duration::from_secs(1);

/// The node's config as it was before the plugin was added.
#[derive(Serialize, Deserialize)]
struct Original {
    path: PathBuf,
    text: String,
}

pub fn install_program() -> Result<()> {
    let (launcher, bundle) = program_paths();
    fs::create_dir_all(&bundle)?;
    for file in fs::read_dir(BUNDLE)? {
        let file = file?;
        // Copied by the kernel, and renamed so that a running plugin keeps its own.
        let unfinished = bundle.join(sys::UNFINISHED_ENDING);
        fs::copy(file.path(), &unfinished)?;
        fs::File::open(&unfinished)?.sync_all()?;
        fs::rename(unfinished, bundle.join(file.file_name()))?;
    }
    sys::write_atomically(&launcher, LAUNCHER.as_bytes(), 0o755)
        .context("cannot install the CNI plugin; check `cni.binDir`")
}

pub fn remove_program() -> Result<()> {
    let (launcher, bundle) = program_paths();
    sys::if_found(fs::remove_file(launcher))?;
    Ok(sys::if_found(fs::remove_dir_all(bundle)).map(drop)?)
}

/// Until it has noticed a new config, each pod's gate holds it.
pub async fn keep_chained() -> Result<()> {
    let mut last_failure = None;
    loop {
        let failure = chain().err().map(|error| format!("{error:#}"));
        failure.iter().filter(|_| failure != last_failure).for_each(sys::warn);
        last_failure = failure;
        tokio::time::sleep(INTERVAL).await;
    }
}

pub fn unchain() -> Result<()> {
    let original = fs::read(original_file())
        .ok()
        .and_then(|text| serde_json::from_slice::<Original>(&text).ok());
    for path in configs()? {
        let Ok(mut config) = serde_json::from_slice::<Value>(&fs::read(&path)?) else { continue };
        let is_its_source = |original: &&Original| {
            original.path.with_extension("conflist") == path
                && chained(&original.text).is_ok_and(|made| made.as_ref() == Some(&config))
        };
        if let Some(original) = original.as_ref().filter(is_its_source) {
            replace(&path, &original.path, &original.text)?;
        } else if let Some(plugins) = config.get_mut("plugins").and_then(Value::as_array_mut)
            && plugins.extract_if(.., |plugin| plugin["type"] == PLUGIN).count() > 0
        {
            replace(&path, &path, &serde_json::to_string_pretty(&config)?)?;
        }
    }
    Ok(())
}

/// A plugin that cannot run would keep every pod from starting, so then none is added.
fn chain() -> Result<()> {
    let shell = Path::new(NODE_ROOT).join("bin/sh");
    ensure!(shell.symlink_metadata().is_ok(), "the node has no /bin/sh, which {PLUGIN} needs");
    // A container runtime uses the first.
    let path = configs()?
        .into_iter()
        .next()
        .context("the node has no CNI config yet; if it has a network, check `cni.confDir`")?;
    let text = fs::read_to_string(&path)?;
    let Some(config) =
        chained(&text).with_context(|| format!("cannot add {PLUGIN} to {}", path.display()))?
    else {
        return Ok(());
    };
    let original = Original { path: path.clone(), text };
    sys::write_atomically(&original_file(), &serde_json::to_vec(&original)?, 0o600)?;
    sys::warn(format_args!("adding {PLUGIN} to {}", path.display()));
    replace(&path, &path.with_extension("conflist"), &serde_json::to_string_pretty(&config)?)
}

/// Returns the config with the plugin at its end, unless it has it. That of a single plugin becomes a list.
fn chained(text: &str) -> Result<Option<Value>> {
    let mut config: Value = serde_json::from_str(text)?;
    ensure!(
        VERSIONS.iter().any(|version| config["cniVersion"] == *version),
        "its `cniVersion` must be one of {}",
        VERSIONS.join(", ")
    );
    if config.get("plugins").is_none() {
        config = json!({"cniVersion": config["cniVersion"], "name": config["name"], "plugins": [config]});
    }
    let plugins = config["plugins"].as_array_mut().context("`plugins` is not a list")?;
    if plugins.iter().any(|plugin| plugin["type"] == PLUGIN) {
        return Ok(None);
    }
    plugins.push(json!({"type": PLUGIN, "capabilities": {ANNOTATIONS: true}}));
    Ok(Some(config))
}

fn configs() -> Result<Vec<PathBuf>> {
    let mut paths =
        fs::read_dir(CONFIGS)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.retain(|path| {
        path.extension()
            .is_some_and(|ending| ["conflist", "conf", "json"].iter().any(|known| ending == *known))
    });
    paths.sort();
    Ok(paths)
}

fn replace(old: &Path, new: &Path, text: &str) -> Result<()> {
    sys::write_atomically(new, text.as_bytes(), old.metadata()?.permissions().mode() & 0o777)?;
    if old != new {
        fs::remove_file(old)?;
    }
    Ok(())
}

fn program_paths() -> (PathBuf, PathBuf) {
    let launcher = Path::new(PROGRAMS).join(PLUGIN);
    (launcher.clone(), launcher.with_extension("d"))
}

fn original_file() -> PathBuf {
    Path::new(STATE_DIRECTORY).join("cni-original.json")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_plugin_is_added_once_to_a_list_or_to_a_single_plugin() {
        for text in [
            r#"{"cniVersion": "1.0.0", "name": "n", "plugins": [{"type": "ptp"}]}"#,
            r#"{"cniVersion": "1.0.0", "name": "n", "type": "ptp"}"#,
        ] {
            let config = chained(text).unwrap().unwrap();
            assert_eq!(
                [&config["name"], &config["plugins"][0]["type"], &config["plugins"][1]["type"]],
                ["n", "ptp", PLUGIN]
            );
            assert_eq!(chained(&config.to_string()).unwrap(), None);
        }
        assert!(chained(r#"{"cniVersion": "1.0.0", "plugins": 1}"#).is_err());
        assert!(chained(r#"{"cniVersion": "0.2.0", "type": "ptp"}"#).is_err());
    }
}
