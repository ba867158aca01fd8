//! Takes a C call's arguments out of its registers and stack, and makes such calls, for signatures that are known only
//! from a manifest at run time.
//!
//! A `Frame` holds a call's registers, and `Values` holds the same arguments laid out as a struct, which is the form
//! that `copy` works on. The side that intercepts a call gets a `Frame` from `enter_with_frame!`, and the side that
//! makes the real call uses `Values::call`. For a function those are the program and the library, and for a callback
//! the reverse.

use std::arch::naked_asm;
use std::cell::UnsafeCell;
use std::mem::offset_of;

use louver_manifest::{MAX_WORDS, Place, Signature, Type};

use crate::memory::{At, Scope};

#[repr(C)]
#[derive(Default)]
pub struct Frame {
    pub integers: [u64; 6],
    floats: [u64; 8],
    /// The address of the first argument on the stack.
    stack: u64,
    /// RAX and RDX.
    pub integer_results: [u64; 2],
    float_results: [u64; 2],
    /// Unless it is 0, the call goes on at this address, with the frame's arguments and its own stack.
    pub jump: u64,
}

pub const FLOATS: usize = offset_of!(Frame, floats);
pub const STACK: usize = offset_of!(Frame, stack);
pub const INTEGER_RESULTS: usize = offset_of!(Frame, integer_results);
pub const FLOAT_RESULTS: usize = offset_of!(Frame, float_results);
pub const JUMP: usize = offset_of!(Frame, jump);
/// The stack space that `enter_with_frame!` takes for a `Frame`. With the return address, it is a multiple of 16.
pub const ROOM: usize = size_of::<Frame>().next_multiple_of(16) + 8;

/// The body of a naked function that saves its argument registers in a `Frame`, calls `$handler(&mut Frame, R11, RAX)`,
/// and returns the results that the handler has left in the frame, or takes its `jump`.
#[macro_export]
macro_rules! enter_with_frame {
    ($handler:path) => {
        ::std::arch::naked_asm!(
            "endbr64",
            "sub rsp, {room}",
            "mov [rsp], rdi", "mov [rsp + 8], rsi", "mov [rsp + 16], rdx",
            "mov [rsp + 24], rcx", "mov [rsp + 32], r8", "mov [rsp + 40], r9",
            ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
            "movq qword ptr [rsp + {floats} + 8 * \\n], xmm\\n",
            ".endr",
            "mov rdx, rax",
            "lea rax, [rsp + {room} + 8]",
            "mov [rsp + {stack}], rax",
            "xor eax, eax",
            ".irp n, 0, 1, 2, 3",
            "mov [rsp + {integer_results} + 8 * \\n], rax",
            ".endr",
            "mov [rsp + {jump}], rax",
            "mov rdi, rsp", "mov esi, r11d",
            "call {handler}",
            "mov r11, [rsp + {jump}]", "test r11, r11", "jnz 2f",
            "mov rax, [rsp + {integer_results}]", "mov rdx, [rsp + {integer_results} + 8]",
            "movq xmm0, qword ptr [rsp + {float_results}]",
            "movq xmm1, qword ptr [rsp + {float_results} + 8]",
            "add rsp, {room}",
            "ret",
            "2:",
            "mov rdi, [rsp]", "mov rsi, [rsp + 8]", "mov rdx, [rsp + 16]",
            "mov rcx, [rsp + 24]", "mov r8, [rsp + 32]", "mov r9, [rsp + 40]",
            ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
            "movq xmm\\n, qword ptr [rsp + {floats} + 8 * \\n]",
            ".endr",
            "add rsp, {room}",
            // A variadic function takes an upper bound of the number of its float arguments in AL.
            "mov eax, 8",
            "jmp r11",
            jump = const $crate::frame::JUMP,
            handler = sym $handler,
            room = const $crate::frame::ROOM,
            floats = const $crate::frame::FLOATS,
            stack = const $crate::frame::STACK,
            integer_results = const $crate::frame::INTEGER_RESULTS,
            float_results = const $crate::frame::FLOAT_RESULTS,
        )
    };
}

/// Calls `function` with the frame's arguments, and stores its result registers in the frame.
///
/// # Safety
/// `function` must be the address of a C function that is safe to call with those arguments. `frame.stack` must point
/// to `stack_words` readable words, which are passed on the stack.
#[unsafe(naked)]
unsafe extern "C" fn call_with_frame(function: u64, frame: &mut Frame, stack_words: usize) {
    naked_asm!(
        "push rbp", "mov rbp, rsp", "push rbx", "push rbx",
        "mov r11, rdi", "mov rbx, rsi",
        "test dl, 1", "jz 2f", "push 0",
        "2:", "mov rax, [rbx + {stack}]",
        "3:", "sub rdx, 1", "jb 4f", "push qword ptr [rax + 8 * rdx]", "jmp 3b",
        "4:",
        "mov rdi, [rbx]", "mov rsi, [rbx + 8]", "mov rdx, [rbx + 16]",
        "mov rcx, [rbx + 24]", "mov r8, [rbx + 32]", "mov r9, [rbx + 40]",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
        "movq xmm\\n, qword ptr [rbx + {floats} + 8 * \\n]",
        ".endr",
        // A variadic function takes an upper bound of the number of its float arguments in AL.
        "mov eax, 8",
        "call r11",
        "mov [rbx + {integer_results}], rax", "mov [rbx + {integer_results} + 8], rdx",
        "movq qword ptr [rbx + {float_results}], xmm0",
        "movq qword ptr [rbx + {float_results} + 8], xmm1",
        "mov rbx, [rbp - 8]", "leave", "ret",
        floats = const FLOATS,
        stack = const STACK,
        integer_results = const INTEGER_RESULTS,
        float_results = const FLOAT_RESULTS,
    )
}

/// Calls `function` with `words` as its integer arguments, and returns RAX.
///
/// # Safety
/// `function` must be the address of a C function that takes only integers and pointers, returns no struct in memory,
/// and is safe to call with these values.
pub unsafe fn call_with_words(function: u64, words: &[u64]) -> u64 {
    let (in_registers, on_stack) = words.split_at(words.len().min(6));
    let mut frame = Frame {
        stack: on_stack.as_ptr().expose_provenance() as u64,
        ..Frame::default()
    };
    frame.integers[..in_registers.len()].copy_from_slice(in_registers);
    // SAFETY: this function's contract says that `function` takes these words. The first six are in the frame, and
    // `frame.stack` points to the other `on_stack.len()`, which outlive the call.
    unsafe { call_with_frame(function, &mut frame, on_stack.len()) };
    frame.integer_results[0]
}

/// A call's arguments and result, laid out as its signature's record says. It must stay in place
/// for as long as any `At` that it has given is in use.
pub struct Values<'m> {
    pub signature: &'m Signature,
    words: UnsafeCell<[u64; 2 * MAX_WORDS]>,
}

impl<'m> Values<'m> {
    pub fn new(signature: &'m Signature) -> Self {
        Self {
            signature,
            words: UnsafeCell::new([0; 2 * MAX_WORDS]),
        }
    }

    fn word(&self, index: usize) -> At {
        // SAFETY: accesses must stay within `words`. The manifest's parser limits the arguments and the result to
        // MAX_WORDS each, and `words` has room for both. The `UnsafeCell` allows writes through `&self`.
        unsafe { At::new(self.words.get().expose_provenance() as u64) }.plus(8 * index)
    }

    pub fn arguments(&self) -> Scope<'m> {
        Scope {
            record: &self.signature.arguments,
            base: self.word(0),
        }
    }

    pub fn result(&self) -> At {
        self.word(MAX_WORDS)
    }

    /// Whether the call has returned 0, or no number.
    pub fn is_ok(&self) -> bool {
        !matches!(self.signature.result, Some(Type::Number(_))) || self.result().word() as u32 == 0
    }

    pub fn take_arguments(&self, frame: &Frame) {
        for (index, place) in self.signature.argument_places.iter().enumerate() {
            self.word(index).set_word(match *place {
                Place::Integer(register) => frame.integers[register],
                Place::Float(register) => frame.floats[register],
                // SAFETY: the word must be readable. `enter_with_frame!` has pointed `frame.stack` at the stack
                // arguments of a call that is still under way, and the signature puts one in this slot.
                Place::Stack(slot) => unsafe { At::new(frame.stack) }.plus(8 * slot).word(),
            });
        }
    }

    pub fn give_result(&self, frame: &mut Frame) {
        let Some(ty) = &self.signature.result else {
            return;
        };
        widen(ty, self.result());
        let Some(places) = &self.signature.result_places else {
            // SAFETY: the address must have room for the result. For a result that does not fit in registers, the ABI
            // has the caller pass such an address in the first integer register.
            unsafe { At::new(frame.integers[0]) }.write(self.result().bytes(ty.size()));
            frame.integer_results[0] = frame.integers[0];
            return;
        };
        for (index, place) in places.iter().enumerate() {
            *frame.result_register(*place) = self.result().plus(8 * index).word();
        }
    }

    /// Calls `function` with these arguments, and stores what it returns at `result()`.
    ///
    /// # Safety
    /// `function` must be the address of a C function that has this signature, and the arguments, with all that they
    /// point to, must be valid for it.
    pub unsafe fn call(&self, function: u64) {
        let (mut frame, mut stack, mut stack_words) = (Frame::default(), [0; MAX_WORDS], 0);
        frame.integers[0] = self.result().address();
        (self.arguments().members()).for_each(|(member, at)| widen(&member.ty, at));
        for (index, place) in self.signature.argument_places.iter().enumerate() {
            *match *place {
                Place::Integer(register) => &mut frame.integers[register],
                Place::Float(register) => &mut frame.floats[register],
                Place::Stack(slot) => {
                    stack_words = slot + 1;
                    &mut stack[slot]
                }
            } = self.word(index).word();
        }
        frame.stack = stack.as_ptr().expose_provenance() as u64;
        // SAFETY: this function's contract says that `function` takes these arguments, which are now where the ABI puts
        // them. `frame.stack` points to `stack`, which has at least `stack_words` and outlives the call.
        unsafe { call_with_frame(function, &mut frame, stack_words) };
        for (index, place) in self.signature.result_places.iter().flatten().enumerate() {
            (self.result().plus(8 * index)).set_word(*frame.result_register(*place));
        }
    }
}

impl Frame {
    /// The first arguments of a call that is under way, if it has so many, and all are integers or pointers.
    pub fn words(&self, count: usize) -> Vec<u64> {
        // SAFETY: `enter_with_frame!` has pointed `stack` at the arguments that are not in registers.
        let on_stack = (0..).map(|slot| unsafe { At::new(self.stack) }.plus(8 * slot).word());
        self.integers
            .into_iter()
            .chain(on_stack)
            .take(count)
            .collect()
    }

    fn result_register(&mut self, place: Place) -> &mut u64 {
        match place {
            Place::Float(register) => &mut self.float_results[register],
            Place::Integer(register) | Place::Stack(register) => {
                &mut self.integer_results[register]
            }
        }
    }
}

/// Extends a narrow number to its whole word, since some compilers rely on it filling its register.
fn widen(ty: &Type, at: At) {
    if let Type::Number(number) = ty {
        at.set_word(at.number(number).cast_unsigned());
    }
}

pub fn errno() -> i32 {
    std::io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

pub fn set_errno(value: i32) {
    // SAFETY: `__errno_location` returns the address of this thread's own errno, which is valid while the thread lives.
    unsafe { *libc::__errno_location() = value };
}
