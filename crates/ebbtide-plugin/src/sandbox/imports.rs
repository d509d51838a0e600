//! The functions that a plugin can import, which are all that it can reach. `module` lists their
//! types, and `docs/plugin-interface.md` describes them.

use std::ops::Range;

use ebbtide_proto::extension::{Field, Operation};
use wasmtime::{Error, Linker, Result, Trap, bail, ensure};

use super::{Guest, gf256};
use crate::limits::{BYTES_PER_FUEL, FUEL_PER_CALL, IMPORT_FUEL, MESSAGE_FUEL, OUTPUT_BYTES};
use crate::module::HOST;

type Caller<'a> = wasmtime::Caller<'a, Guest>;

pub(super) fn define(linker: &mut Linker<Guest>) -> Result<()> {
    linker
        .func_wrap(HOST, "arguments", arguments)?
        .func_wrap(HOST, "input", input)?
        .func_wrap(HOST, "output", output)?
        .func_wrap(HOST, "get", get)?
        .func_wrap(HOST, "set", set)?
        .func_wrap(HOST, "reserve_frame", reserve_frame)?
        .func_wrap(HOST, "message", message)?
        .func_wrap(HOST, "call", call)?
        .func_wrap(HOST, "reply", reply)?
        .func_wrap(HOST, "inject", inject)?
        .func_wrap(HOST, "recovered", recovered)?
        .func_wrap(HOST, "gf_mul_add", gf_mul_add)?;
    Ok(())
}

/// Those beyond the operation's own read as zero, so that more can be added.
fn arguments(mut caller: Caller<'_>, to: u32, count: u32) -> Result<()> {
    let len = count.saturating_mul(8);
    let (memory, guest) = enter(&mut caller, len)?;
    let to = within(memory, to, len)?;
    guest.loan.with(|running| {
        let values = match running.call.operation {
            Operation::Init => &guest.plugin.settings[..],
            _ => running.call.arguments,
        };
        let values = values.iter().chain(std::iter::repeat(&0));
        for (place, value) in memory[to].as_chunks_mut().0.iter_mut().zip(values) {
            *place = value.to_le_bytes();
        }
    });
    Ok(())
}

fn input(mut caller: Caller<'_>, offset: u32, to: u32, capacity: u32) -> Result<u32> {
    let (memory, guest) = enter(&mut caller, 0)?;
    let to = within(memory, to, capacity)?;
    let (copied, len) = guest.loan.with(|running| {
        let rest = running.call.input.get(offset as usize..);
        let rest = rest.unwrap_or_default();
        (copy(rest, &mut memory[to]), rest.len())
    });
    guest.charge(copied as u64 / BYTES_PER_FUEL)?;
    Ok(len.try_into().unwrap_or(u32::MAX))
}

fn output(mut caller: Caller<'_>, from: u32, len: u32) -> Result<()> {
    let (memory, guest) = enter(&mut caller, len)?;
    let bytes = &memory[within(memory, from, len)?];
    guest.loan.with(|running| {
        let output = &mut running.call.output;
        check_size(output.len() + bytes.len())?;
        output.extend_from_slice(bytes);
        Ok(())
    })
}

fn get(mut caller: Caller<'_>, id: u32, path: u64) -> Result<u64> {
    let guest = caller.data_mut();
    guest.charge(4 * IMPORT_FUEL)?;
    let field = declared(id, guest.plugin.compiled.readable, "read")?;
    Ok(guest.loan.with(|running| running.context.get(field, path)))
}

fn set(mut caller: Caller<'_>, id: u32, path: u64, value: u64) -> Result<()> {
    let guest = caller.data_mut();
    guest.charge(4 * IMPORT_FUEL)?;
    let field = declared(id, guest.plugin.compiled.writable, "wrote")?;
    let loan = &mut guest.loan;
    Ok(loan.with(|running| running.context.set(field, path, value))?)
}

fn reserve_frame(mut caller: Caller<'_>, frame_type: u64, size: u32) -> Result<()> {
    let guest = caller.data_mut();
    guest.charge(IMPORT_FUEL)?;
    let loan = &mut guest.loan;
    Ok(loan.with(|running| running.context.reserve_frame(frame_type, size as usize))?)
}

fn message(mut caller: Caller<'_>, from: u32, len: u32) -> Result<()> {
    let (memory, guest) = enter(&mut caller, len)?;
    let message = &memory[within(memory, from, len)?];
    check_size(message.len())?;
    guest.charge(MESSAGE_FUEL)?;
    match &guest.plugin.listener {
        Some(listener) => listener(guest.serial, message),
        None => guest.loan.with(|running| running.context.message(message)),
    }
    Ok(())
}

fn call(mut caller: Caller<'_>, name: u32, name_len: u32, from: u32, len: u32) -> Result<u64> {
    let (memory, guest) = enter(&mut caller, len)?;
    let name = &memory[within(memory, name, name_len)?];
    let input = &memory[within(memory, from, len)?];
    let mut declared = guest.plugin.manifest().calls.iter();
    let Some(name) = declared.find(|declared| declared.as_bytes() == name) else {
        let name = name[..name.len().min(64)].escape_ascii();
        bail!("it called {name}, which its manifest does not declare");
    };
    // The callee earns this much by being called, and it must not come from nowhere.
    guest.fuel = (guest.fuel.checked_sub(FUEL_PER_CALL)).ok_or(Trap::OutOfFuel)?;
    let (loan, reply) = (&mut guest.loan, &mut guest.reply);
    Ok(loan.with(|running| running.context.call(name, input, reply))?)
}

fn reply(mut caller: Caller<'_>, to: u32, capacity: u32) -> Result<u32> {
    let (memory, guest) = enter(&mut caller, capacity)?;
    let to = within(memory, to, capacity)?;
    copy(&guest.reply, &mut memory[to]);
    Ok(guest.reply.len().try_into().unwrap_or(u32::MAX))
}

/// Only a plugin that has the permission gets this far with such an import.
fn inject(mut caller: Caller<'_>, path: u64, number: u64, from: u32, len: u32) -> Result<()> {
    let (memory, guest) = enter(&mut caller, len)?;
    let payload = &memory[within(memory, from, len)?];
    let loan = &mut guest.loan;
    Ok(loan.with(|running| running.context.inject(path, number, payload))?)
}

fn recovered(mut caller: Caller<'_>, path: u64, number: u64) -> Result<()> {
    let guest = caller.data_mut();
    guest.charge(IMPORT_FUEL)?;
    let loan = &mut guest.loan;
    Ok(loan.with(|running| running.context.recovered(path, number))?)
}

fn gf_mul_add(mut caller: Caller<'_>, to: u32, from: u32, len: u32, factor: u32) -> Result<()> {
    let (memory, _) = enter(&mut caller, len)?;
    let ranges = [within(memory, to, len)?, within(memory, from, len)?];
    let Ok([to, from]) = memory.get_disjoint_mut(ranges) else {
        bail!("it gave gf_mul_add buffers that overlap");
    };
    gf256::mul_add(to, from, factor as u8);
    Ok(())
}

impl Guest {
    /// Host functions have an allowance of their own, as large as the code's, since touching the
    /// store's would cost more than most of them do.
    #[inline]
    fn charge(&mut self, fuel: u64) -> Result<()> {
        self.fuel = self.fuel.checked_sub(fuel).ok_or(Trap::OutOfFuel)?;
        Ok(())
    }
}

/// Charges for a function that handles `bytes`.
#[inline]
fn enter<'a>(caller: &'a mut Caller<'_>, bytes: u32) -> Result<(&'a mut [u8], &'a mut Guest)> {
    let memory = caller.data().memory.expect("the module was checked");
    let (memory, guest) = memory.data_and_store_mut(caller);
    guest.charge(IMPORT_FUEL + u64::from(bytes) / BYTES_PER_FUEL)?;
    Ok((memory, guest))
}

#[inline]
fn within(memory: &[u8], start: u32, len: u32) -> Result<Range<usize>> {
    let end = (start as usize).checked_add(len as usize);
    let end = end.filter(|end| *end <= memory.len());
    Ok(start as usize..end.ok_or(Trap::MemoryOutOfBounds)?)
}

/// Copies as much as fits, and returns how much that was.
#[inline]
fn copy(from: &[u8], to: &mut [u8]) -> usize {
    let len = from.len().min(to.len());
    to[..len].copy_from_slice(&from[..len]);
    len
}

fn check_size(len: usize) -> Result<()> {
    ensure!(
        len <= OUTPUT_BYTES,
        "invalid output: over {OUTPUT_BYTES} bytes"
    );
    Ok(())
}

#[inline]
fn declared(id: u32, allowed: u64, verb: &str) -> Result<Field> {
    match Field::from_id(id) {
        Some(field) if allowed >> id & 1 == 1 => Ok(field),
        Some(field) => bail!("it {verb} {field}, which its manifest does not declare"),
        None => Err(Error::msg(format!("there is no field {id}"))),
    }
}
