//! The names by which the programs know cgroups and interfaces that no agent has seen yet.

use super::{Programs, btf, programs::Owner};
use crate::cgroup::Cgroup;
use anyhow::{Context, Result, anyhow, ensure};
use aya::maps::{Array, lpm_trie::Key};
use egress_common::{CGROUP_LEVELS, CgroupName, InterfaceName, NamedCgroup, Naming};
use egress_sys::Hierarchy;
use std::{
    collections::{BTreeMap, HashMap},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

/// It leaves some levels for those above the top, which a container does not see.
const MAX_DEPTH: usize = CGROUP_LEVELS as usize - 8;
const MAX_NAME_BYTES: usize = 254;

pub struct Names {
    naming: Naming,
    top: PathBuf,
    /// A path keeps its number for as long as it is in the tree, since the programs may be on their way down it.
    numbers: HashMap<PathBuf, u64>,
    last_number: u64,
}

impl Names {
    /// Also loads the programs, for an agent.
    pub fn load(hierarchy: &Hierarchy, namespace: u64) -> Result<(Self, Programs)> {
        Self::try_load(hierarchy, namespace).map_err(|error| {
            // The verifier's log would follow.
            let cause = format!("{error:#}");
            anyhow!(
                "{}; use a kernel that has CONFIG_DEBUG_INFO_BTF and is not locked down for confidentiality",
                cause.lines().next().unwrap_or_default()
            )
        })
    }

    /// Fails for a path that the programs cannot follow.
    pub fn check(&self, path: &Path) -> Result<()> {
        let below = path.strip_prefix(&self.top).context("it is not in the cgroup hierarchy")?;
        ensure!(
            below.iter().count() <= MAX_DEPTH
                && below.iter().all(|name| name.len() <= MAX_NAME_BYTES),
            "use a path of up to {MAX_DEPTH} names, with up to {MAX_NAME_BYTES} bytes in each"
        );
        Ok(())
    }

    /// Makes these the paths that belong to sandboxes, but for those that fail [`Self::check`].
    pub fn set_cgroups<'a>(
        &mut self,
        programs: &mut Programs,
        cgroups: impl Iterator<Item = (&'a Path, NamedCgroup)>,
    ) -> Result<()> {
        let cgroups: Vec<_> = cgroups.filter(|(path, _)| self.check(path).is_ok()).collect();
        let (mut numbers, mut steps, mut ends) = (HashMap::new(), HashMap::new(), BTreeMap::new());
        for (path, named) in cgroups {
            let (mut reached, mut parent) = (PathBuf::new(), 0);
            for name in path.strip_prefix(&self.top)? {
                reached.push(name);
                let number = *self.numbers.entry(reached.clone()).or_insert_with(|| {
                    self.last_number += 1;
                    self.last_number
                });
                numbers.insert(reached.clone(), number);
                steps.insert(CgroupName { parent, name: padded(name.as_bytes()) }, number);
                parent = number;
            }
            ends.insert(parent, named);
        }
        self.numbers = numbers;
        programs.replace("NAMED_CGROUPS", ends)?;
        programs.replace("CGROUP_NAMES", steps)?;
        self.publish(programs)
    }

    /// The guarded interfaces, by names that may end in `*`.
    pub fn set_interfaces<'a>(
        &self,
        programs: &mut Programs,
        patterns: impl Iterator<Item = &'a str>,
    ) -> Result<()> {
        let key = |pattern: &str| {
            // A whole name is matched with the zero that ends it.
            let start = pattern.strip_suffix('*').map_or(format!("{pattern}\0"), String::from);
            Key::<InterfaceName>::new(8 * start.len() as u32, padded(start.as_bytes()))
        };
        programs.replace_prefixes("PATTERNS", patterns.map(key).collect())
    }

    fn try_load(hierarchy: &Hierarchy, namespace: u64) -> Result<(Self, Programs)> {
        let top = hierarchy.top().to_owned();
        let (id, offsets) = (Cgroup::create(&top)?.id()?, btf::offsets()?);
        let naming = Naming { top: id, namespace, generation: 0, offsets };
        let mut names = Self { naming, top, numbers: HashMap::new(), last_number: 0 };
        let mut programs = Programs::load_object(Owner::Agent { reads_names: true })?;
        names.publish(&mut programs)?;
        Ok((names, programs))
    }

    fn publish(&mut self, programs: &mut Programs) -> Result<()> {
        self.naming.generation += 1;
        Ok(Array::try_from(programs.map("NAMING")?)?.set(0, self.naming, 0)?)
    }
}

fn padded<const BYTES: usize>(name: &[u8]) -> [u8; BYTES] {
    std::array::from_fn(|index| name.get(index).copied().unwrap_or(0))
}
