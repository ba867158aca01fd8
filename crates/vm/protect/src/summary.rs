//! `louver vm list`: the state and mode of each VM on the host, cut down from its `status`. A VM that does not answer
//! is still listed.

use louver_discover::VmProcess;
use serde::Serialize;

use crate::status::{Mode, State, status};
use crate::{Error, Result, Vm, discover};

#[derive(Debug, Serialize)]
pub struct Summary {
    #[serde(flatten)]
    pub process: VmProcess,
    /// None if the VM did not answer.
    pub state: Option<State>,
    pub mode: Option<Mode>,
    pub standby: bool,
}

/// Every VM. This works on stock KVM too.
pub fn list() -> Result<Vec<Summary>> {
    let mut summaries = Vec::new();
    for process in discover::all()? {
        let (state, mode, standby) = match Vm::open(process.clone()).and_then(|vm| status(&vm)) {
            Ok(status) => (Some(status.state), status.mode, status.standby),
            Err(Error::Gone) => continue,
            Err(Error::Unresponsive) => (None, None, false),
            Err(error) if error.means_unprotected() => (Some(State::untouched()), None, false),
            Err(error) => return Err(error),
        };
        summaries.push(Summary {
            process,
            state,
            mode,
            standby,
        });
    }
    Ok(summaries)
}
