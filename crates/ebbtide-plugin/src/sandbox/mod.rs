//! Runs plugins in wasmtime: one store, and so one memory, for each plugin and connection.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Instant;

use ebbtide_proto::extension::{Call, Context, Extension, Fault, Field, Operation};
use wasmtime::{
    Config, Engine, InstancePre, Linker, Memory, Module, ResourceLimiter, Store, Trap, TypedFunc,
};

use self::heap::Heap;
use self::loan::{Loan, Running};
use crate::limits::{
    CALL_DEPTH, FUEL_PER_CALL, FUEL_PER_FRAME, FUEL_PER_FRAME_BYTE, FUEL_PER_MILLISECOND,
    INSTANCES, MEMORY_BYTES, SAVED_CALLS, STACK_BYTES, TABLE_ELEMENTS,
};
use crate::{LoadError, Manifest, Plugin, module};

/// Memory that starts no larger is quicker to allocate and clear than to map.
const HEAP_MEMORY_BYTES: u64 = 256 << 10;

mod gf256;
mod heap;
mod imports;
mod loan;

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// Counts a call in [`DEPTH`], and out again even if a listener panics.
struct Nesting;

pub(crate) struct Runtime {
    /// For plugins that start with little memory, and for the others.
    on_heap: Linker<Guest>,
    mapped: Linker<Guest>,
    instances: Arc<AtomicUsize>,
}

pub(crate) struct Compiled {
    pub(crate) manifest: Manifest,
    linked: InstancePre<Guest>,
    /// A bit for each declared field.
    readable: u64,
    writable: u64,
    serials: AtomicU64,
    instances: Arc<AtomicUsize>,
}

/// What host functions know of the instance that calls them.
struct Guest {
    plugin: Arc<Plugin>,
    serial: u64,
    memory: Option<Memory>,
    loan: Loan,
    /// What host functions may still spend in this call.
    fuel: u64,
    /// The output of the last operation that it called.
    reply: Vec<u8>,
}

pub(crate) struct Instance {
    store: Store<Guest>,
    /// By hook.
    entries: Vec<TypedFunc<(), u64>>,
    /// The fuel of one call.
    fuel: u64,
    /// The fuel that it has earned and not spent, and when its timer last added to that.
    savings: u64,
    paid_at: Option<Instant>,
}

impl Runtime {
    pub(crate) fn new() -> Result<Self, LoadError> {
        let mut config = Config::new();
        config
            .consume_fuel(true)
            .max_wasm_stack(STACK_BYTES)
            .wasm_backtrace_max_frames(None)
            // Plugins have little data, which is quicker to copy than to map.
            .memory_init_cow(false);
        let mut heap = config.clone();
        heap.with_host_memory(Arc::new(Heap))
            .memory_reservation(0)
            .memory_reservation_for_growth(0)
            .memory_guard_size(0);
        // The default reserves 4 GiB for each instance, to spare the bounds checks.
        config
            .memory_reservation(MEMORY_BYTES)
            .memory_guard_size(module::PAGE)
            .memory_may_move(false);
        let link = |config: &Config| {
            let mut linker = Linker::new(&Engine::new(config)?);
            imports::define(&mut linker).map(|()| linker)
        };
        Ok(Self {
            on_heap: link(&heap).map_err(runtime_error)?,
            mapped: link(&config).map_err(runtime_error)?,
            instances: Arc::default(),
        })
    }

    pub(crate) fn compile(&self, plugin: &[u8], manifest: Manifest) -> Result<Compiled, LoadError> {
        let linker = match module::initial_memory(plugin) <= HEAP_MEMORY_BYTES {
            true => &self.on_heap,
            false => &self.mapped,
        };
        let module = Module::from_binary(linker.engine(), plugin).map_err(runtime_error)?;
        let bits = |fields: &[Field]| fields.iter().fold(0, |all, one| all | 1 << *one as u32);
        Ok(Compiled {
            linked: linker.instantiate_pre(&module).map_err(runtime_error)?,
            readable: bits(&manifest.reads),
            writable: bits(&manifest.writes),
            serials: AtomicU64::new(1),
            instances: self.instances.clone(),
            manifest,
        })
    }
}

impl Instance {
    pub(crate) fn new(plugin: Arc<Plugin>) -> Result<Self, Fault> {
        let compiled = plugin.compiled.clone();
        // Dropping the guest counts it out again.
        let live = compiled.instances.fetch_add(1, Ordering::Relaxed);
        let guest = Guest {
            plugin,
            serial: compiled.serials.fetch_add(1, Ordering::Relaxed),
            memory: None,
            loan: Loan::default(),
            fuel: 0,
            reply: Vec::new(),
        };
        if live >= INSTANCES {
            return Err(Fault::new(format!("{INSTANCES} instances are running")));
        }
        let mut store = Store::new(compiled.linked.module().engine(), guest);
        store.limiter(|guest| guest);
        let fuel = compiled.manifest.fuel;
        store.set_fuel(fuel).map_err(explain)?;
        let instance = compiled.linked.instantiate(&mut store).map_err(explain)?;
        store.data_mut().memory = instance.get_memory(&mut store, module::MEMORY);
        let hooks = compiled.manifest.hooks.iter();
        let entries = hooks.map(|hook| instance.get_typed_func(&mut store, &hook.export));
        Ok(Self {
            entries: entries.collect::<Result<_, _>>().map_err(explain)?,
            store,
            fuel,
            savings: fuel.saturating_mul(SAVED_CALLS),
            paid_at: None,
        })
    }

    /// The fuel for a call. Those that the plugin brings about itself earn it nothing.
    fn allowance(&mut self, context: &mut Context<'_>, operation: &Operation) -> u64 {
        let earned = match operation {
            Operation::Timer => {
                let now = context.now();
                let since = now.saturating_duration_since(self.paid_at.replace(now).unwrap_or(now));
                FUEL_PER_MILLISECOND.saturating_mul(since.as_millis() as u64)
            }
            Operation::WriteFrame(_)
            | Operation::FrameAcked(_)
            | Operation::FrameLost(_)
            | Operation::PacketRecovered => 0,
            _ => FUEL_PER_CALL,
        };
        let most = self.fuel.saturating_mul(SAVED_CALLS);
        self.savings = self.savings.saturating_add(earned).min(most);
        self.savings.min(self.fuel)
    }
}

impl Extension for Instance {
    fn run(&mut self, context: &mut Context<'_>, call: Call<'_>) -> Result<u64, Fault> {
        let _nesting = Nesting::enter()?;
        let fuel = self.allowance(context, call.operation);
        self.store.set_fuel(fuel).map_err(explain)?;
        self.store.data_mut().fuel = fuel;

        let entry = &self.entries[call.hook];
        let mut running = Running { context, call };
        let result = loan::lend(&mut self.store, &mut running, |store| entry.call(store, ()));

        let left = self.store.get_fuel().unwrap_or(0);
        let spent = fuel.saturating_sub(left) + (fuel - self.store.data().fuel);
        self.savings = self.savings.saturating_sub(spent);
        if let (Operation::WriteFrame(_), len @ 1..) =
            (running.call.operation, running.call.output.len())
        {
            let earned = FUEL_PER_FRAME + FUEL_PER_FRAME_BYTE * len as u64;
            self.savings = self.savings.saturating_add(earned);
        }
        result.map_err(|error| match error.downcast_ref() {
            Some(Trap::OutOfFuel) if fuel < self.fuel => {
                Fault::new("it ran out of fuel: it keeps using more than its share")
            }
            _ => explain(error),
        })
    }
}

impl Nesting {
    #[inline]
    fn enter() -> Result<Self, Fault> {
        let depth = DEPTH.get();
        if depth >= CALL_DEPTH {
            return Err(Fault::new(format!("calls nest over {CALL_DEPTH} deep")));
        }
        DEPTH.set(depth + 1);
        Ok(Self)
    }
}

impl Drop for Nesting {
    #[inline]
    fn drop(&mut self) {
        DEPTH.set(DEPTH.get() - 1);
    }
}

impl ResourceLimiter for Guest {
    fn memory_growing(&mut self, _: usize, to: usize, _: Option<usize>) -> wasmtime::Result<bool> {
        let declared = self.plugin.manifest().memory;
        wasmtime::ensure!(
            to as u64 <= declared,
            "it grew its memory beyond the {declared} bytes that it declares"
        );
        Ok(true)
    }

    fn table_growing(&mut self, _: usize, to: usize, _: Option<usize>) -> wasmtime::Result<bool> {
        Ok(to <= TABLE_ELEMENTS)
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let instances = &self.plugin.compiled.instances;
        instances.fetch_sub(1, Ordering::Relaxed);
    }
}

#[cold]
fn explain(error: wasmtime::Error) -> Fault {
    match error.downcast_ref() {
        Some(Trap::OutOfFuel) => Fault::new("it ran out of fuel"),
        Some(Trap::MemoryOutOfBounds) => Fault::new("it accessed memory out of bounds"),
        Some(Trap::StackOverflow) => Fault::new("it overflowed its stack"),
        Some(Trap::UnreachableCodeReached) => Fault::new("it panicked"),
        _ => Fault::new(error.root_cause().to_string()),
    }
}

fn runtime_error(error: wasmtime::Error) -> LoadError {
    LoadError::Runtime(format!("{error:#}"))
}
