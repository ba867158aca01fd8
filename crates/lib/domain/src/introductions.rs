//! How a library in a *domain* of its caller's address space comes to call another. Each of its threads needs a slot in
//! the other's domain, and asks the program for one, since that opens domains and tells them of forks. The calls then
//! go from gate to gate (`louver_crossing::passage`). The program may lie about the slot, but the other's gate lets a
//! thread only into one that was made for it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use louver_crossing::channel::{Closed, Party};
use louver_crossing::keys::MAX_DOMAINS;
use louver_crossing::passage::Seat;
use louver_marshal::wire::{Result, tag};

use crate::keyed::{domain, is_parting};
use crate::worker::{self, WORKER, Worker};

/// `Permits::resistant`, which a library's constructor needs before there is an instance.
pub(crate) static RESISTANT: AtomicU64 = AtomicU64::new(0);

/// None on a thread that the library has started.
pub fn own_seat() -> Option<Seat> {
    WORKER.try_with(|worker| worker.channel()?.seat()).ok()?
}

/// Sends an `INTRODUCE` request to this thread's caller, and replaces it with the answer. It may be one that a library
/// which this one calls has made.
pub fn ask_caller(message: &mut Vec<u8>) -> Result<()> {
    let resists =
        |domain: u8| RESISTANT.load(Relaxed) >> (usize::from(domain) % MAX_DOMAINS) & 1 != 0;
    if let [tag::INTRODUCE, host, tag::THREAD, guest, ..] = message[..]
        && usize::from(guest) == domain()
        && resists(guest)
        && !resists(host)
    {
        return Err("it does not resist a hostile caller, as the library that calls it must; use --backend process".into());
    }
    if is_parting() {
        return Err(
            "a handler in the child of a fork cannot make its thread's first call to it".into(),
        );
    }
    let carry = |worker: &Worker| {
        worker
            .channel()
            .ok_or(Closed)?
            .exchange(Party::Library, message, None)
    };
    match worker::within_call(|| WORKER.try_with(carry)) {
        Ok(Ok(())) => Ok(()),
        _ => Err("its caller has ended".into()),
    }
}
