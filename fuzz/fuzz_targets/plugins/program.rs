//! WebAssembly functions made of loops and arithmetic, and an interpreter to run them in.

use std::collections::BTreeSet;

use ebbtide_fuzz::Input;

const LOCALS: usize = 3;
const I32: u8 = 0x7f;
const ADD: u8 = 0x6a;
const COMPARISONS: [u8; 10] = [0x47, 0x49, 0x48, 0x4b, 0x4a, 0x4d, 0x4c, 0x4f, 0x4e, 0x46];
const ARITHMETIC: [u8; 9] = [ADD, 0x6b, 0x6c, 0x71, 0x72, 0x73, 0x74, 0x75, 0x76];

/// The body of an export `f`, whose locals take their first values from its memory.
#[derive(Debug, Default)]
pub(crate) struct Program(Vec<Statement>);

#[derive(Debug)]
enum Statement {
    Set(usize, Value),
    BranchIf(usize, Value),
    If(Value, Vec<Statement>, Vec<Statement>),
    Block(Vec<Statement>),
    Loop(Vec<Statement>),
}

#[derive(Debug)]
enum Value {
    Constant(i32),
    Get(usize),
    Tee(usize, Box<Value>),
    IsZero(Box<Value>),
    Binary(u8, Box<[Value; 2]>),
    Select(Box<[Value; 3]>),
}

/// Small, or near a multiple of 2^28. With steps that large, an endless loop soon repeats itself.
pub(crate) fn constant(input: &mut Input<'_>) -> i32 {
    let byte = i32::from(input.byte());
    ((byte >> 4) << 28).wrapping_add([1, 0, 0, 0, -1, 2, -2, 8][byte as usize % 8])
}

impl Program {
    pub(crate) fn new(input: &mut Input<'_>) -> Self {
        Self(vec![Statement::new_loop(input, 0)])
    }

    pub(crate) fn module(&self, manifest: &[u8]) -> Vec<u8> {
        let mut body = vec![1, LOCALS as u8, I32];
        for local in 0..LOCALS as u8 {
            body.extend([0x41, 4 * local, 0x28, 2, 0, 0x21, local]);
        }
        self.0
            .iter()
            .for_each(|statement| statement.write(&mut body));
        body.extend([0x42, 0, 0x0b]);
        let sections: [(u8, &[u8]); 6] = [
            (1, &[1, 0x60, 0, 1, 0x7e]),
            (3, &[1, 0]),
            (5, &[1, 0, 1]),
            (7, b"\x02\x01f\0\0\x06memory\x02\0"),
            (10, &[vec![1], sized(&body)].concat()),
            (0, &[&sized(b"ebbtide-manifest"), manifest].concat()),
        ];
        let sections = sections.map(|(id, content)| [vec![id], sized(content)].concat());
        [b"\0asm\x01\0\0\0".to_vec(), sections.concat()].concat()
    }

    /// Whether a loop comes round with its locals as they were, which means that it never ends.
    pub(crate) fn repeats_itself(&self, locals: [i32; LOCALS]) -> bool {
        let mut machine = Machine { locals, fuel: 200 };
        matches!(machine.run(&self.0), Err(Exit::Repeated))
    }
}

impl Statement {
    fn new(input: &mut Input<'_>, depth: usize) -> Self {
        let (how, local) = (
            input.below(if depth < 4 { 10 } else { 7 }),
            input.below(LOCALS),
        );
        match how {
            0..3 => {
                let operands = [Value::Get(local), Value::Constant(constant(input))];
                Self::Set(local, Value::Binary(ADD, operands.into()))
            }
            3..5 => Self::Set(local, Value::new(input, 0)),
            5..7 => Self::BranchIf(input.below(depth), Value::comparison(input, 0)),
            7 => {
                let test = Value::comparison(input, 0);
                Self::If(
                    test,
                    Self::list(input, depth + 1),
                    Self::list(input, depth + 1),
                )
            }
            8 => Self::Block(Self::list(input, depth + 1)),
            _ => Self::new_loop(input, depth),
        }
    }

    fn new_loop(input: &mut Input<'_>, depth: usize) -> Self {
        let again = Self::BranchIf(0, Value::comparison(input, 0));
        let mut body = Self::list(input, depth + 1);
        body.push(again);
        Self::Loop(body)
    }

    fn list(input: &mut Input<'_>, depth: usize) -> Vec<Self> {
        Vec::from_iter((0..=input.below(4)).map(|_| Self::new(input, depth)))
    }

    fn write(&self, out: &mut Vec<u8>) {
        let mut block = |start: &[u8], body: &[Self], end: &[u8]| {
            out.extend(start);
            body.iter().for_each(|statement| statement.write(out));
            out.extend(end);
        };
        match self {
            Self::Set(local, value) => block(&value.code(), &[], &[0x21, *local as u8]),
            Self::BranchIf(depth, test) => block(&test.code(), &[], &[0x0d, *depth as u8]),
            Self::If(test, then, otherwise) => {
                block(&[test.code(), vec![0x04, 0x40]].concat(), then, &[]);
                block(&[0x05], otherwise, &[0x0b]);
            }
            Self::Block(body) => block(&[0x02, 0x40], body, &[0x0b]),
            Self::Loop(body) => block(&[0x03, 0x40], body, &[0x0b]),
        }
    }
}

impl Value {
    fn new(input: &mut Input<'_>, depth: usize) -> Self {
        let how = input.below(if depth < 4 { 12 } else { 6 });
        let mut operand = || Self::new(input, depth + 1);
        match how {
            0..3 => Self::Get(how),
            3..6 => Self::Constant(constant(input)),
            6 | 7 => {
                let operands = [operand(), operand()];
                Self::Binary(input.pick(&ARITHMETIC), operands.into())
            }
            8 => Self::comparison(input, depth + 1),
            9 => Self::IsZero(operand().into()),
            10 => Self::Select([operand(), operand(), operand()].into()),
            _ => {
                let value = operand();
                Self::Tee(input.below(LOCALS), value.into())
            }
        }
    }

    fn comparison(input: &mut Input<'_>, depth: usize) -> Self {
        match COMPARISONS.get(input.below(12)) {
            Some(code) => Self::Binary(*code, [(); 2].map(|()| Self::new(input, depth)).into()),
            None => Self::new(input, depth),
        }
    }

    fn code(&self) -> Vec<u8> {
        let (operands, last): (&[Self], _) = match self {
            Self::Constant(value) => (&[], [vec![0x41], leb128((*value).into())].concat()),
            Self::Get(local) => (&[], vec![0x20, *local as u8]),
            Self::Tee(local, value) => (std::slice::from_ref(value), vec![0x22, *local as u8]),
            Self::IsZero(value) => (std::slice::from_ref(value), vec![0x45]),
            Self::Binary(code, operands) => (&operands[..], vec![*code]),
            Self::Select(operands) => (&operands[..], vec![0x1b]),
        };
        operands.iter().flat_map(Self::code).chain(last).collect()
    }
}

/// In five bytes, which suit any 32-bit value.
fn leb128(value: i64) -> Vec<u8> {
    let group = |n: u32| (value >> (7 * n)) as u8 & 0x7f | if n < 4 { 0x80 } else { 0 };
    (0..5).map(group).collect()
}

fn sized(content: &[u8]) -> Vec<u8> {
    [&leb128(content.len() as i64), content].concat()
}

struct Machine {
    locals: [i32; LOCALS],
    fuel: u32,
}

enum Exit {
    Branch(usize),
    Repeated,
    OutOfFuel,
}

impl Machine {
    fn run(&mut self, body: &[Statement]) -> Result<(), Exit> {
        for statement in body {
            match statement {
                Statement::Set(local, value) => self.locals[*local] = self.value(value),
                Statement::BranchIf(depth, test) => match self.value(test) {
                    0 => {}
                    _ => return Err(Exit::Branch(*depth)),
                },
                Statement::If(test, then, otherwise) => {
                    let body = if self.value(test) != 0 {
                        then
                    } else {
                        otherwise
                    };
                    self.enter(body)?;
                }
                Statement::Block(body) => _ = self.enter(body)?,
                Statement::Loop(body) => {
                    let mut seen = BTreeSet::new();
                    while self.enter(body)? {
                        self.fuel = self.fuel.checked_sub(1).ok_or(Exit::OutOfFuel)?;
                        seen.insert(self.locals)
                            .then_some(())
                            .ok_or(Exit::Repeated)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Returns whether the body branched to its own label.
    fn enter(&mut self, body: &[Statement]) -> Result<bool, Exit> {
        match self.run(body) {
            Err(Exit::Branch(0)) => Ok(true),
            Err(Exit::Branch(depth)) => Err(Exit::Branch(depth - 1)),
            other => other.map(|()| false),
        }
    }

    fn value(&mut self, value: &Value) -> i32 {
        match value {
            Value::Constant(value) => *value,
            Value::Get(local) => self.locals[*local],
            Value::Tee(local, value) => {
                self.locals[*local] = self.value(value);
                self.locals[*local]
            }
            Value::IsZero(value) => (self.value(value) == 0).into(),
            Value::Binary(code, operands) => {
                binary(*code, operands.each_ref().map(|v| self.value(v)))
            }
            Value::Select(operands) => match operands.each_ref().map(|v| self.value(v)) {
                [_, chosen, 0] | [chosen, _, _] => chosen,
            },
        }
    }
}

fn binary(code: u8, [a, b]: [i32; 2]) -> i32 {
    let (x, y) = (a.cast_unsigned(), b.cast_unsigned());
    let tests = [
        a == b,
        a != b,
        a < b,
        x < y,
        a > b,
        x > y,
        a <= b,
        x <= y,
        a >= b,
        x >= y,
    ];
    match code {
        ..0x50 => tests[usize::from(code - 0x46)].into(),
        ADD => a.wrapping_add(b),
        0x6b => a.wrapping_sub(b),
        0x6c => a.wrapping_mul(b),
        0x71 => a & b,
        0x72 => a | b,
        0x73 => a ^ b,
        0x74 => a.wrapping_shl(y),
        0x75 => a.wrapping_shr(y),
        _ => x.wrapping_shr(y).cast_signed(),
    }
}
