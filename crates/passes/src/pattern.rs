//! Patterns: small trees of ops, which say what a rewrite or a fusion applies to.

use shardwise_graph::ops::Op;
use shardwise_graph::{Program, ValueId};

/// What a value may be made of.
#[derive(Clone, Debug)]
pub enum Pattern {
    /// Any value, which gets this name. One name is one value.
    Value(&'static str),
    /// A constant whose one element is this number.
    Number(f64),
    /// The first result of a node whose op passes the test. The patterns are for its first operands.
    /// Those of a commutative function match in either order.
    Node(Test, Vec<Pattern>),
}

/// Which ops a [`Pattern::Node`] takes.
#[derive(Clone, Debug)]
pub enum Test {
    /// Just this one.
    Is(Op),
    /// Those for which this holds.
    When(fn(&Op) -> bool),
}

/// Any value, under `name`.
pub fn value(name: &'static str) -> Pattern {
    Pattern::Value(name)
}

/// The result of `op` on `operands`.
pub fn op<const N: usize>(op: impl Into<Op>, operands: [Pattern; N]) -> Pattern {
    Pattern::Node(Test::Is(op.into()), operands.into())
}

/// The result of any op that passes `test`.
pub fn when<const N: usize>(test: fn(&Op) -> bool, operands: [Pattern; N]) -> Pattern {
    Pattern::Node(Test::When(test), operands.into())
}

/// One way in which a pattern fits.
#[derive(Clone, Debug, Default)]
pub struct Match {
    /// The nodes, in the order in which the pattern is written.
    pub nodes: Vec<usize>,
    values: Vec<(&'static str, ValueId)>,
}

impl Match {
    /// The value that got `name`.
    pub fn value(&self, name: &str) -> ValueId {
        self.get(name).expect("the pattern has this name")
    }

    /// The value that got `name`, if the pattern has that name.
    pub fn get(&self, name: &str) -> Option<ValueId> {
        self.values.iter().find(|(known, _)| *known == name).map(|(_, value)| *value)
    }
}

impl Pattern {
    /// Every way in which this fits `value`.
    pub fn matches(&self, program: &Program, value: ValueId) -> Vec<Match> {
        self.extend(program, value, Match::default())
    }

    fn extend(&self, program: &Program, value: ValueId, mut found: Match) -> Vec<Match> {
        let node = program.producer(value);
        match self {
            Self::Value(name) if found.get(name).is_none_or(|known| known == value) => {
                found.values.push((name, value));
                vec![found]
            }
            Self::Number(number) if program.number(value) == Some(*number) => vec![found],
            Self::Node(test, operands) if node.outputs[0] == value && test.passes(&node.op) => {
                found.nodes.push(program.values[value.0].node);
                let in_order = |inputs: &[ValueId]| {
                    operands.iter().zip(inputs).fold(
                        vec![found.clone()],
                        |ways, (pattern, &input)| {
                            ways.into_iter()
                                .flat_map(|way| pattern.extend(program, input, way))
                                .collect()
                        },
                    )
                };
                let mut ways = in_order(&node.inputs);
                if matches!(node.op, Op::Function(function) if function.is_commutative()) {
                    ways.extend(in_order(&[node.inputs[1], node.inputs[0]]));
                }
                ways
            }
            _ => Vec::new(),
        }
    }
}

impl Test {
    fn passes(&self, op: &Op) -> bool {
        match self {
            Self::Is(wanted) => op == wanted,
            Self::When(test) => test(op),
        }
    }
}
