//! Prepares the mounts of the host's files that a job is given.

use crate::{
    Setup, Tree,
    gate::Bound,
    git::{Layer, Note},
    overlay,
    stage::Stage,
    tree,
};
use anyhow::{Context, Result};
use egress_init::Mount;
use egress_kernel::mount;
use std::path::{Path, PathBuf};

#[derive(Default)]
pub struct View {
    pub mounts: Vec<Mount>,
    /// The directories whose files the job shares with the host.
    pub bound: Vec<Bound>,
    /// Each with the job's mount of it.
    pub layers: Vec<(Layer, PathBuf)>,
    pub writes_as_another: bool,
}

impl View {
    pub fn prepare(setup: &Setup, job: &Path, id: &str, stage: &mut Stage) -> Result<Self> {
        let mut view = Self::default();
        for directory in overlay::with_mounts_beneath(&setup.system)? {
            if !setup.hidden.iter().any(|hidden| directory.starts_with(hidden)) {
                view.add_system(&directory, setup, stage)
                    .with_context(|| format!("cannot show {}", directory.display()))?;
            }
        }
        for tree in &setup.trees {
            view.add_tree(tree, setup, stage)?;
        }
        let writable =
            setup.trees.iter().filter(|tree| tree.is_writable).map(|tree| tree.path.clone());
        for (index, repository) in setup.repositories.iter().enumerate() {
            let note = Note {
                repository: repository.clone(),
                worker: setup.worker.clone(),
                sandbox: setup.sandbox.clone(),
                id: id.into(),
                writable: writable.clone().collect(),
                umask: setup.umask,
                on_commit: setup.on_commit.clone(),
            };
            let common = &repository.common;
            let (layer, shown) = Layer::create(&job.join("git").join(index.to_string()), note, stage)
                .with_context(|| format!("cannot give the job its own copy of {common:?}; to let it work in that directory, name it with --rw"))?;
            view.writes_as_another |= layer.writes_as_another;
            match Bound::holding(&view.bound, common) {
                Some((tree, relative)) => mount::attach(
                    tree::open(&shown)?,
                    mount::locate_beneath(&tree.shown, relative)?,
                )?,
                None => view.mounts.push(Mount::new(shown.clone(), common)),
            }
            view.layers.push((layer, shown));
        }
        Ok(view)
    }

    fn add_system(&mut self, path: &Path, setup: &Setup, stage: &mut Stage) -> Result<()> {
        let absent: Vec<_> =
            setup.hidden.iter().filter_map(|hidden| hidden.strip_prefix(path).ok()).collect();
        let place = stage.place();
        // Overlays cannot be stacked without end, and some file systems take none.
        if path.is_dir() && overlay::mount(path, &absent, None, &place).is_ok() {
            self.mounts.push(Mount::new(place, path));
            return Ok(());
        }
        self.add_tree(&Tree { path: path.into(), is_writable: false }, setup, stage)
    }

    fn add_tree(
        &mut self,
        Tree { path, is_writable }: &Tree,
        setup: &Setup,
        stage: &mut Stage,
    ) -> Result<()> {
        let (copy, is_mapped) = match is_writable {
            true => tree::open_writable(path, &setup.worker)?,
            false => (tree::open_read_only(path)?, false),
        };
        self.writes_as_another |= is_mapped;
        let raw = stage.add(copy)?;
        let shown = stage.add_shared(tree::open(&raw)?)?;
        if path.is_dir() {
            self.bound.push(Bound::new(path, &raw, &shown, *is_writable)?);
        }
        self.mounts.push(Mount::new(shown, path));
        Ok(())
    }
}
