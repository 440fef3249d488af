//! The parts of a job's own copies that hold its work, and so stay the host's.

use super::{
    Bound, Gate,
    caller::{Caller, Entry, Named, identity},
    held, rules,
};
use crate::git::Layer;
use egress_kernel::mount;
use egress_sys as sys;
use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

impl Gate {
    /// Makes one that the host does not have yet. Returns whether `named` was such a directory.
    pub(super) fn make_shared_directory(
        &mut self,
        caller: Caller,
        named: &Named,
    ) -> io::Result<bool> {
        if !rules::Names::may_be_shared(&named.text) {
            return Ok(false);
        }
        let Some(Entry { directory, name, path, .. }) = self.resolve(caller, named, false)? else {
            return Ok(false);
        };
        if mount::locate_beneath(&directory, name.as_ref()).is_ok() {
            return Ok(false);
        }
        let in_layer = |(index, common): (usize, &PathBuf)| {
            Some((
                index,
                path.strip_prefix(common).ok().filter(|name| Layer::is_for_submodules(name))?,
            ))
        };
        let parent = identity(&directory)?;
        let is_parent = |held: &&held::Held| {
            File::open(&held.own).is_ok_and(|own| identity(own) == Ok(parent))
                && self.rules.shared_in(&held.path).contains(&held.path.join(&name))
        };
        let (layer, held) = (
            self.layers.iter().enumerate().find_map(in_layer),
            self.holds.all.iter().find(is_parent),
        );
        let held = held.map(|held| (held.hosts().join(&name), held.path.join(&name)));
        sys::as_user(self.user, || match (layer, held) {
            (Some((layer, name)), _) => self.share_submodules(layer, name).map(|()| true),
            (_, Some((hosts, path))) => {
                fs::create_dir_all(hosts).and_then(|()| self.share(&path)).map(|()| true)
            }
            _ => Ok(false),
        })
    }

    /// Shows the host's own `path` in the held directory above it.
    pub(super) fn share(&self, path: &Path) -> io::Result<()> {
        let raw = Bound::open_raw(&self.trees, path)?;
        let (tree, relative) = Bound::holding(&self.trees, path).ok_or(io::ErrorKind::NotFound)?;
        let place = mount::make_place(&tree.shown, relative, raw.metadata()?.is_dir(), None)?;
        mount::attach(mount::copy(raw)?, place)
    }

    /// Shows the host's own directory of submodules in a private git directory.
    pub(super) fn share_submodules(&mut self, layer: usize, name: &Path) -> io::Result<()> {
        let (hosts, jobs) = &self.layer_mounts[layer];
        let (raw, shown) = (hosts.join(name), jobs.join(name));
        fs::create_dir_all(&raw)?;
        mount::attach(
            mount::copy(mount::locate(&raw)?)?,
            mount::make_place(File::open(jobs)?, name, true, None)?,
        )?;
        self.trees.push(Bound::new(&self.layers[layer].join(name), &raw, &shown, true)?);
        Ok(())
    }
}
