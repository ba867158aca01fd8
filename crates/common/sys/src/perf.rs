//! Counts the events of one thread by `perf_event_open`. A counter ends with its descriptor, and so leaves nothing
//! behind if this process is killed.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::fs::File;
use std::io::{Error, Read, Result};
use std::os::fd::{AsRawFd, FromRawFd};
use std::time::Duration;

use perf_event_open_sys::{bindings, ioctls, perf_event_open};

#[derive(Clone, Copy)]
pub enum Event<'a> {
    /// One of the processor's own, while the thread runs a guest's user mode.
    InGuestsUserMode(u64),
    /// A tracepoint's id, and which of its hits count.
    Tracepoint(u64, &'a CStr),
}

pub struct Counter(File);

impl Counter {
    pub fn start(thread: i32, event: Event) -> Result<Self> {
        let mut attributes = bindings::perf_event_attr::default();
        attributes.size = size_of_val(&attributes) as u32;
        attributes.read_format = bindings::PERF_FORMAT_TOTAL_TIME_RUNNING.into();
        attributes.set_disabled(1);
        (attributes.type_, attributes.config) = match event {
            Event::InGuestsUserMode(code) => {
                attributes.set_exclude_host(1);
                attributes.set_exclude_kernel(1);
                (bindings::PERF_TYPE_RAW, code)
            }
            Event::Tracepoint(id, _) => (bindings::PERF_TYPE_TRACEPOINT, id),
        };
        let flags = bindings::PERF_FLAG_FD_CLOEXEC.into();
        // SAFETY: the pointer is to a local of the size that it states.
        let file = match unsafe { perf_event_open(&mut attributes, thread, -1, -1, flags) } {
            -1 => return Err(Error::last_os_error()),
            // SAFETY: the descriptor is new, so nothing else owns it.
            descriptor => unsafe { File::from_raw_fd(descriptor) },
        };
        // SAFETY: the descriptor is a counter's, and the kernel only reads the filter, which is a C string.
        let has_failed = unsafe {
            matches!(event, Event::Tracepoint(_, filter)
                if ioctls::SET_FILTER(file.as_raw_fd(), filter.as_ptr().cast_mut()) != 0)
                || ioctls::ENABLE(file.as_raw_fd(), 0) != 0
        };
        if has_failed {
            return Err(Error::last_os_error());
        }
        Ok(Self(file))
    }

    /// The count so far, and for how long the thread has run while it was counted.
    pub fn read(&self) -> Result<(u64, Duration)> {
        let mut words = [[0; 8]; 2];
        (&self.0).read_exact(words.as_flattened_mut())?;
        let [count, nanoseconds] = words.map(u64::from_ne_bytes);
        Ok((count, Duration::from_nanos(nanoseconds)))
    }
}
