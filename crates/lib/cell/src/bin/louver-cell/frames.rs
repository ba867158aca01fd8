//! Writes a signal's frame on the program's stack, laid out as Linux does, and reads it back at `sigreturn`. A cell has
//! no kernel to do so. The frame does not say which *view*, or page table, the thread runs in, so a forged one cannot
//! lead into a protected library.

use std::io::Result;

use libc::*;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::interrupts::{Info, RESTART};
use crate::signals::Action;
use crate::stub::{USER_CODE, USER_DATA};
use crate::thread::Thread;
use crate::vcpu::Extended;

const RED_ZONE: u64 = 128;
/// The context has an XSAVE area, and its stack segment.
const CONTEXT_FLAGS: u64 = 0x3;
/// Where that area tells a handler of its size, and the marks of its start and end.
const NOTES_OFFSET: usize = 464;
const MAGIC: [u32; 2] = [0x4650_5853, 0x4650_5845];
/// Trap, direction and resume.
const FLAGS_OFF_IN_A_HANDLER: u64 = 0x1_0500;

#[repr(C)]
#[derive(Default, FromBytes, IntoBytes, Immutable)]
struct Context {
    flags: u64,
    link: u64,
    stack: [u64; 3],
    general: [u64; 15],
    rsp: u64,
    rip: u64,
    rflags: u64,
    segments: u64,
    error: u64,
    vector: u64,
    old_mask: u64,
    fault_address: u64,
    extended: u64,
    reserved: [u64; 8],
    mask: u64,
}

impl Thread {
    fn extended_with_notes(&self) -> Result<Vec<u8>> {
        let Extended(mut area) = self.vcpu.extended()?;
        let (size, sets) = (area.len() as u32, self.vcpu.abilities.register_sets as u32);
        let notes = [MAGIC[0], size + 4, sets, 0, size];
        area[NOTES_OFFSET..][..size_of_val(&notes)].copy_from_slice(notes.as_bytes());
        area.extend(MAGIC[1].as_bytes());
        Ok(area)
    }

    pub fn enter_handler(&mut self, action: Action, info: &Info) -> Result<()> {
        let (frame, stack) = (self.task.frame, self.task.signal_stack);
        let top = match action.flags & SA_ONSTACK as u64 != 0
            && stack.size > 0
            && !stack.holds(frame.rsp)
        {
            true => stack.start.wrapping_add(stack.size),
            false => frame.rsp.wrapping_sub(RED_ZONE),
        };
        let area = self.extended_with_notes()?;
        let extended = top.wrapping_sub(area.len() as u64) & !63;
        let context = Context {
            flags: CONTEXT_FLAGS,
            stack: stack.described(frame.rsp),
            general: frame.general,
            rsp: frame.rsp,
            rip: frame.rip,
            rflags: frame.flags,
            segments: USER_CODE | USER_DATA << 48,
            error: frame.error,
            vector: frame.vector,
            old_mask: self.task.mask,
            // CR2 may still hold an address at which a domain has faulted.
            fault_address: if info[0] as i32 == SIGSEGV {
                info[2]
            } else {
                0
            },
            extended,
            mask: self.task.mask,
            ..Context::default()
        };
        let bytes = [
            action.restorer.as_bytes(),
            context.as_bytes(),
            info.as_bytes(),
        ]
        .concat();
        let rsp = (extended.wrapping_sub(bytes.len() as u64) & !15).wrapping_sub(8);
        self.task.write(extended, &area)?;
        self.task.write(rsp, &bytes)?;

        let frame = &mut self.task.frame;
        (frame.rip, frame.rsp) = (action.handler, rsp);
        frame.flags &= !FLAGS_OFF_IN_A_HANDLER;
        *frame.register(REG_RDI) = info[0] & 0xffff_ffff;
        *frame.register(REG_RSI) = rsp + 8 + size_of::<Context>() as u64;
        *frame.register(REG_RDX) = rsp + 8;
        *frame.register(REG_RAX) = 0;
        self.vcpu.set_extended(&Extended::cleared())
    }

    fn restore(&mut self) -> Result<()> {
        let context: Context = zerocopy::transmute!(self.task.words::<38>(self.task.frame.rsp)?);
        let extended = match context.extended {
            0 => Extended::cleared(),
            address => Extended(
                self.task
                    .read(address, self.vcpu.abilities.extended_size())?,
            ),
        };
        self.replace_mask(context.mask)?;
        self.vcpu.set_extended(&extended)?;
        let frame = &mut self.task.frame;
        (frame.general, frame.rsp) = (context.general, context.rsp);
        (frame.rip, frame.flags) = (context.rip, context.rflags);
        // Linux ignores a failure too.
        let _ = self.replace_signal_stack(context.stack);
        Ok(())
    }

    pub fn leave_handler(&mut self) -> Result<()> {
        match self.restore() {
            Err(error) if error.raw_os_error() == Some(RESTART) => self.answer(Err(error)),
            Err(_) => self.force(SIGSEGV, SI_KERNEL, 0),
            Ok(()) => Ok(()),
        }
    }
}
