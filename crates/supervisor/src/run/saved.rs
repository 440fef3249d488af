//! Adds to a job's flags the options that files have saved.

use super::{Job, Variable, view::toolchains::Places};
use anyhow::{Context, Result, anyhow};
use egress_config::SavedOptions;
use std::path::{Path, PathBuf};

/// What the job has already takes precedence, so call it for the weakest file last.
pub fn apply(job: &mut Job, saved: &SavedOptions, file: &Path, home: &Path) -> Result<()> {
    let (places, file) = (Places { home, environment: &job.environment }, file.display());
    let expand = |path: &PathBuf| {
        let in_home = path.starts_with("~").then(|| places.expand(path.to_str()?)).flatten();
        in_home.unwrap_or_else(|| job.workspace.join(path))
    };
    let options = &mut job.options;
    for path in saved.ro.iter().map(expand) {
        path.metadata().with_context(|| format!("{file}: `ro`: cannot use {}", path.display()))?;
        options.read_only.push(path);
    }
    options.writable.extend(saved.rw.iter().map(expand));
    options.keeps_home = options.keeps_home.or(saved.keep_home);
    options.limits.memory_bytes = options.limits.memory_bytes.or(saved.memory.map(|own| own.0));
    options.limits.processes = options.limits.processes.or(saved.pids.map(|own| own.0));
    job.launch.timeout = job.launch.timeout.or(saved.timeout.map(|own| own.0));
    let parse = |text: &String| {
        let variable = Variable::parse(text.into()).map_err(|why| anyhow!("{file}: `env`: {why}"));
        variable.map(|variable| variable.written_in(&file))
    };
    let variables = saved.env.iter().map(parse).collect::<Result<Vec<_>>>()?;
    // Of two with one name, the later one counts.
    job.variables.splice(0..0, variables);
    Ok(())
}
