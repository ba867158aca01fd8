//! `liblouver_runtime.so`, the program's side of a call to a protected library. The program loads a *stub* in place of
//! the library, each of whose functions is a *gate* that jumps here. The runtime turns the call into a message, runs
//! any callbacks, and turns the reply into the call's results.
//!
//! It runs in the program, with the program's rights, so the library relies on none of it: `louver_domain` checks each
//! message. The library is in another process, or in a *domain*: a part of this one that the program cannot reach.
//!
//! Read `exports`, then `dispatch`, which chooses where a call runs, and then this file: a call by the *general path*.
//! `link` carries its
//! messages, with `keyed` for a domain, on a channel from `lines`. `references`, `loans`, `luggage` and `surroundings` make up
//! parts of a message. After the first call, `compiled` gives most functions code of their own, which leaves only what
//! is rare to the general path. `fork`, `imports`, `local`, `owned` and `crash` each stand by themselves.
#![allow(unsafe_code)]

mod compiled;
mod crash;
mod dispatch;
mod exports;
mod fork;
mod imports;
mod keyed;
mod lines;
mod link;
mod loans;
mod local;
mod luggage;
mod owned;
mod references;
mod surroundings;

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::Ordering;

use louver_compiler::caller::Callers;
use louver_crossing::Permits;
use louver_crossing::stub::{Place, StubHeader, StubSettings};
use louver_manifest::{Callback, Manifest, Signature, Type};
use louver_marshal::copy::Copier;
use louver_marshal::floats::FloatMode;
use louver_marshal::frame::{Values, set_errno};
use louver_marshal::memory::At;
use louver_marshal::wire::{MAX_BYTES, Put, Reader, Result, TOO_LARGE, about, tag};
use louver_sys::lock;

use link::Link;
use references::{Kept, ProgramSide};

thread_local! {
    /// A bit for each domain that has called this thread back.
    static CALLBACKS_UNDER_WAY: Cell<u64> = const { Cell::new(0) };
}

fn is_called_back_by(domain: usize) -> bool {
    CALLBACKS_UNDER_WAY.get() & 1 << domain != 0
}

/// One stub, from its first call to the end of the process.
struct Stub {
    manifest: Manifest,
    /// By its gate's number, each function's name and its index in the manifest, if it is declared.
    exports: Vec<(String, Option<usize>)>,
    /// The addresses of the stub's parts.
    gates: u64,
    jumps: u64,
    targets: u64,
    variable_addresses: u64,
    local: local::LocalCopy,
    permits: Permits,
    callers: OnceLock<Option<Callers>>,
    link: &'static Link,
    kept: owned::Owned<Kept>,
}

/// Prints to the program's `stdout` what the library has printed to its own.
fn print(bytes: &[u8], is_flushed: bool) {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
    }
    if bytes.is_empty() {
        return;
    }
    // SAFETY: `bytes` is readable for its length. `stdout` is the stream that the library would have used without us.
    unsafe {
        libc::fwrite(bytes.as_ptr().cast(), 1, bytes.len(), stdout);
        if is_flushed {
            libc::fflush(stdout);
        }
    }
}

impl Stub {
    fn new(header: &StubHeader, known: &mut fork::Known) -> Result<Self> {
        let base = std::ptr::from_ref(header).expose_provenance() as u64;
        let settings: StubSettings = header.settings()?;
        let manifest =
            Manifest::parse(settings.manifest.as_bytes()).map_err(|error| error.to_string())?;
        let exports = settings.exports.into_iter().map(|name| {
            let function = manifest.function(&name);
            (name, function)
        });
        let link = match settings.place {
            Place::Keyed(domain) => &keyed::links()[domain],
            place => known.link_for(place, settings.index, settings.library_count),
        };
        Ok(Self {
            exports: exports.collect(),
            manifest,
            gates: base.wrapping_add_signed(header.gates),
            jumps: base.wrapping_add_signed(header.jumps),
            targets: base.wrapping_add_signed(header.targets),
            variable_addresses: base.wrapping_add_signed(header.variables),
            // SAFETY: the launcher has put so many bytes there, in the stub, which is never unloaded while it is in use.
            local: local::LocalCopy::new(
                unsafe { At::new(base.wrapping_add_signed(header.image)) }
                    .bytes(header.image_size as usize),
            ),
            permits: settings.permits,
            callers: OnceLock::new(),
            link,
            kept: Default::default(),
        })
    }

    fn of(header: &StubHeader) -> &'static Self {
        // SAFETY: `state` must be null or point to a live `Stub`. It starts as null, and the only store to it, below,
        // is of a leaked one, with Release ordering.
        let known = || unsafe { header.state.load(Ordering::Acquire).cast::<Self>().as_ref() };
        known().unwrap_or_else(|| {
            let _blocked = link::SignalsBlocked::new();
            let mut all = lock(&fork::KNOWN);
            known().unwrap_or_else(|| {
                let stub: &Self = Box::leak(Box::new(Self::new(header, &mut all).unwrap_or_else(
                    |problem| {
                        louver_crossing::say(format_args!("cannot read a stub: {problem}"));
                        std::process::abort()
                    },
                )));
                stub.introduce(&mut all);
                header.state.store(
                    std::ptr::from_ref(stub).cast_mut().cast(),
                    Ordering::Release,
                );
                stub
            })
        })
    }

    fn introduce(&'static self, known: &mut fork::Known) {
        if known.stubs.is_empty() {
            crash::explain_faults();
        }
        known.stubs.push(self);
        if let Place::Keyed(_) = self.link.place {
            known.links = keyed::links().iter().collect();
        }
    }

    /// Reports a call that has failed, and returns what it must. errno is then the library's, or else as it was
    /// `before`.
    fn conclude(
        &self,
        name: &str,
        function: Option<usize>,
        done: Result<i32>,
        before: i32,
    ) -> Option<u64> {
        let refusal = done.as_ref().err().map(|problem| {
            louver_crossing::say(format_args!("{}: {name}: {problem}", self.manifest.name));
            self.refusal(function)
        });
        set_errno(done.ok().filter(|errno| *errno != 0).unwrap_or(before));
        refusal
    }

    /// What a call that has failed returns. It aborts if any value would be a lie.
    fn refusal(&self, function: Option<usize>) -> u64 {
        let signatures =
            function.map_or(&[][..], |index| self.manifest.functions[index].signatures());
        let first = signatures.iter().find(|it| it.crosses());
        if !first.is_some_and(|it| it.result.is_none() || it.returns_status()) {
            std::process::abort();
        }
        self.manifest.refusal.cast_unsigned()
    }

    fn call(
        &'static self,
        function: usize,
        variant: usize,
        values: &Values<'static>,
    ) -> Result<i32> {
        let signature = values.signature;
        let mut message = Vec::with_capacity(256);
        message.push(tag::CALL);
        message.extend_from_slice(&(function as u16).to_le_bytes());
        message.push(variant as u8);
        let told = self.surroundings();
        surroundings::tell(&self.manifest, &mut message);
        message.word(FloatMode::current().0.into());
        if signature.has_path {
            surroundings::tell_directory(&mut message);
        }
        let mut copier = Copier::for_call(
            ProgramSide::new(self, Some(function)),
            signature,
            values.arguments().base,
        );
        let sent = copier.send_call(&mut message);
        crash::forget();
        sent?;
        self.pack(function, &mut message)?;
        if message.len() > MAX_BYTES {
            return Err(TOO_LARGE.into());
        }
        self.link.exchange(&mut message)?;
        if message.first() != Some(&tag::REFUSAL) {
            self.allow_compiled_calls(told);
        }
        self.converse(signature, &mut copier, values.result(), message)
    }

    /// Runs the library's callbacks, from its first `message` on, and takes its reply. Returns its errno.
    fn converse(
        &'static self,
        signature: &'static Signature,
        copier: &mut Copier<'static, ProgramSide>,
        result: At,
        mut message: Vec<u8>,
    ) -> Result<i32> {
        loop {
            let mut from = Reader(&message);
            let tag = from.byte()?;
            if tag == tag::REFUSAL {
                return Err(String::from_utf8_lossy(from.0).into());
            }
            if tag == tag::NUMBER
                && signature
                    .result
                    .iter()
                    .all(|ty| matches!(ty, Type::Number(_)))
            {
                result.set_word(from.word()?);
                return Ok(from.word()? as i32);
            }
            references::take_releases(self, &mut from)?;
            print(from.run()?, from.flag()?);
            if tag == tag::CALLBACK {
                // The library waits for an answer, and can get none.
                message = self
                    .call_back(&mut from)
                    .inspect_err(|_| self.link.sever())?;
                self.link.exchange(&mut message)?;
                continue;
            }
            if tag == tag::OUTPUT {
                let errno =
                    (copier.side.write_output(&mut from)).inspect_err(|_| self.link.sever())?;
                message.restart(tag::RETURN);
                message.word(errno as u64);
                self.link.exchange(&mut message)?;
                continue;
            }
            let errno =
                i32::from_le_bytes([from.byte()?, from.byte()?, from.byte()?, from.byte()?]);
            FloatMode(from.word()? as u32).adopt();
            copier.side.free_gifts();
            let received = copier.receive_reply(signature.result.as_ref(), result, &mut from);
            crash::forget();
            received?;
            (copier.side.function).map_or(Ok(()), |function| self.unpack(function, &mut from))?;
            return Ok(errno);
        }
    }

    fn call_back(&'static self, from: &mut Reader) -> Result<Vec<u8>> {
        let number = from.word()?.wrapping_sub(self.link.origin);
        let (kind, address) = (self.with_kept(|kept| kept.callback(number))?)
            .ok_or("it has called a callback that this caller has not passed")?;
        let Callback {
            name, signatures, ..
        } = &self.manifest.callbacks[kind];
        let signature = from.choice(signatures)?;
        let values = Values::new(signature);
        let mut copier =
            Copier::for_callback(ProgramSide::new(self, None), &values, self.manifest.level);
        copier.receive_call(from).map_err(about(name))?;
        let outer = CALLBACKS_UNDER_WAY.get();
        if let Place::Keyed(domain) = self.link.place {
            CALLBACKS_UNDER_WAY.set(outer | 1 << domain);
        }
        // SAFETY: `address` must be a function of this signature. It comes from our own list of what the program has
        // passed as callbacks of this kind, into which the library gives only an index. `receive_call` has built the
        // arguments.
        unsafe { values.call(address) };
        CALLBACKS_UNDER_WAY.set(outer);
        let mut reply = vec![tag::RETURN];
        copier.send_reply(signature.result.as_ref(), values.result(), &mut reply)?;
        copier.side.send_texts(&mut reply);
        copier.side.free_gifts();
        Ok(reply)
    }
}
