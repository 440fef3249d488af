//! Puts the programs on the host's end of a container's veth, ahead of whatever else is there.
//!
//! They belong to the veth and to no process, so they hold until it is removed.

use super::{Pins, Programs, assembly, programs::Owner};
use crate::netlink::Link;
use anyhow::{Context, Result};
use aya::programs::{ProgramError, ProgramFd, ProgramInfo, SchedClassifier, TcAttachType};
use egress_common::{Captured, Opening};
use std::os::fd::AsFd;

const HOLD: &str = "egress_hold";
const HUB: &str = "egress_hub";
/// What the container sends comes first, so that the other is never there without it.
const CAPTURE: [(&str, Hook); 2] = [("egress_from", INGRESS), ("egress_to", EGRESS)];

const INGRESS: Hook = Hook { side: TcAttachType::Ingress, number: 46 };
const EGRESS: Hook = Hook { side: TcAttachType::Egress, number: 47 };

const NEEDS: &str = "a container of its own needs Linux 6.6 or later, with CONFIG_NET_XGRESS";

#[derive(Clone, Copy)]
struct Hook {
    side: TcAttachType,
    /// In the kernel's `enum bpf_attach_type`.
    number: u32,
}

/// Drops all that comes in at `link`, until an agent captures it. It needs no agent itself.
pub fn hold(link: &Link) -> Result<()> {
    let mut programs = Programs::open(Owner::Run)?;
    let hold = programs.classifier(HOLD)?;
    assembly::attach_tcx(link.index, INGRESS.number, hold.fd()?.as_fd(), None).context(NEEDS)
}

/// Takes every program of egress's off `link`.
pub fn release(link: &Link) -> Result<()> {
    CAPTURE.iter().rev().try_for_each(|(_, hook)| hook.keep_only(link, None))
}

pub(crate) fn is_own(program: &ProgramInfo) -> bool {
    let mut names = CAPTURE.iter().map(|(name, _)| *name).chain([HOLD, HUB]);
    names.any(|name| program.name() == name.as_bytes())
}

impl Programs {
    /// Says whose each veth is, and what may go round the proxy.
    pub fn set_containers(
        &mut self,
        containers: &[Captured],
        openings: Vec<Opening>,
    ) -> Result<()> {
        self.replace("OPENINGS", openings.into_iter().map(|opening| (opening, 1u8)))?;
        self.replace("BY_SANDBOX", containers.iter().map(|one| (one.sandbox, *one)))?;
        self.replace("BY_INTERFACE", containers.iter().map(|one| (one.interface, *one)))?;
        let pins = Pins::of_containers();
        match (containers.is_empty(), pins.exist()) {
            // An empty set keeps the file system, and with it the maps that the next agent takes over.
            (false, false) => pins.add(Default::default()).and_then(|_| self.pin_denials()),
            (true, true) => Ok(pins.keep_only(&[])?),
            _ => Ok(()),
        }
    }

    pub fn capture(&mut self, link: &Link) -> Result<()> {
        (CAPTURE.into_iter().try_for_each(|(name, hook)| self.put_first(name, link, hook)))
            .with_context(|| format!("cannot capture {} ({NEEDS})", link.name.escape_debug()))
    }

    /// Whether this agent's programs are the first on the link of this name.
    pub fn captures(&mut self, link: &str) -> bool {
        CAPTURE.into_iter().all(|(name, hook)| {
            let first = hook.programs(link).ok().and_then(|all| all.first().map(ProgramInfo::id));
            self.classifier(name).is_ok_and(|own| Some(own.id()) == first)
        })
    }

    pub(crate) fn serve_hub(&mut self, link: &Link) -> Result<()> {
        self.put_first(HUB, link, INGRESS).context(NEEDS)
    }

    /// At no moment is the hook without one of ours.
    fn put_first(&mut self, name: &str, link: &Link, hook: Hook) -> Result<()> {
        let (wanted, there) = (self.classifier(name)?, hook.programs(&link.name)?);
        let attach = |program: &ProgramInfo, replaced: Option<ProgramFd>| {
            let replaced = replaced.as_ref().map(AsFd::as_fd);
            anyhow::Ok(assembly::attach_tcx(
                link.index,
                hook.number,
                program.fd()?.as_fd(),
                replaced,
            )?)
        };
        match there.iter().position(|program| program.id() == wanted.id()) {
            Some(0) => {}
            // A program cannot be on one hook twice, so another stands in while it moves.
            Some(_) => {
                let hold = self.classifier(HOLD)?;
                attach(&hold, None)?;
                hook.keep_only(link, Some(&hold))?;
                attach(&wanted, Some(hold.fd()?))?;
            }
            None => {
                let earlier = there.first().filter(|first| is_own(first));
                attach(&wanted, earlier.map(ProgramInfo::fd).transpose()?)?;
            }
        }
        hook.keep_only(link, Some(&wanted))
    }

    /// Most nodes have no container, so these are loaded when they are first needed.
    fn classifier(&mut self, name: &str) -> Result<ProgramInfo> {
        let program = self.object.program_mut(name).context("the object has no such program")?;
        let program: &mut SchedClassifier = program.try_into()?;
        match program.load() {
            Ok(()) | Err(ProgramError::AlreadyLoaded) => Ok(program.info()?),
            Err(error) => Err(error).with_context(|| format!("the kernel refused {name}")),
        }
    }
}

impl Hook {
    /// In the order in which they run.
    fn programs(self, link: &str) -> Result<Vec<ProgramInfo>> {
        Ok(SchedClassifier::query_tcx(link, self.side)?.1)
    }

    fn keep_only(self, link: &Link, kept: Option<&ProgramInfo>) -> Result<()> {
        // The query fails for a link that has gone, and on a kernel that has no such programs.
        for program in self.programs(&link.name).unwrap_or_default() {
            if is_own(&program) && kept.is_none_or(|kept| kept.id() != program.id()) {
                assembly::detach_tcx(link.index, self.number, program.fd()?.as_fd())?;
            }
        }
        Ok(())
    }
}
