//! Which cores each process may use.

use anyhow::{Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

pub(crate) struct Placement {
    /// For what is being compared: relays, the floor and the peers.
    pub(crate) measured: Vec<usize>,
    /// For the generators, the center and the conductor.
    pub(crate) others: Vec<usize>,
}

impl Placement {
    pub(crate) fn shared() -> Result<Self> {
        let cores = allowed_cores()?;
        Ok(Self { measured: cores.clone(), others: cores })
    }

    /// Gives the measured servers one core, and keeps everything else off it.
    pub(crate) fn one_core() -> Result<Self> {
        let mut others = allowed_cores()?;
        ensure!(
            others.len() >= 2,
            "--one-core needs a second core for the generator, and only one is available"
        );
        let measured = others.split_off(others.len() - 1);
        confine_thread(&others)?;
        Ok(Self { measured, others })
    }
}

pub(crate) fn allowed_cores() -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core)).collect())
}

/// Confines the calling thread, and so all that it starts from now on.
pub(crate) fn confine_thread(cores: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    cores.iter().for_each(|core| set.set(*core));
    Ok(sched_setaffinity(None, &set)?)
}
