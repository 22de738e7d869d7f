//! Checks the engine against a naive twin.
//!
//! The twin evaluates the whole program in f64, backward ops included, and every element of every
//! output and state is compared with it. The twin's gradients are in turn held against finite
//! differences of its forward pass, so a wrong gradient rule cannot hide in both.

mod case;
mod device;
mod rounding;
mod sequence_twin;
mod team;
mod twin;

use std::collections::HashMap;
use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub use case::{Case, Random};
pub use device::{computed, engine, is_on_cpu, setups};
use shardwise_graph::{Expr, Node, Precision, Program};
use shardwise_runtime::passes::{Pipeline, choose_precision, decompose, differentiate};

use case::Data;
use device::Setup;
use rounding::Distance;
use twin::Values;

/// The exact elements of each output and state, by name.
type Results = HashMap<String, Vec<f64>>;

/// Channel counts on both sides of each vector and tile width.
pub const CHANNELS: [usize; 10] = [1, 3, 5, 16, 17, 33, 48, 64, 70, 130];

/// For each row of `table`, checks the value of the expression that `build` makes of it, and its
/// gradient with respect to each real input and state.
#[track_caller]
pub fn check<T: Debug>(table: impl IntoIterator<Item = T>, build: impl Fn(&Case, &T) -> Expr) {
    report(table, |row| {
        // A plan with no backward pass keeps and fuses other things, so it is checked too.
        let [forward, both] = [Case::new(), Case::new()];
        forward.graph.output("value", &build(&forward, row));
        let value = build(&both, row);
        both.graph.output("value", &value);
        let variables = both.variables.borrow().clone();
        let loss = (&value * both.input(&value.shape())).sum();
        let mut loss_alone = finish(&both)?;
        loss_alone.outputs = vec![("loss".into(), loss.id().unwrap())];
        let exprs: Vec<_> = variables.iter().map(|(_, variable)| variable.clone()).collect();
        for ((name, _), gradient) in variables.iter().zip(both.graph.gradients(&loss, &exprs)) {
            gradient.inspect(|gradient| both.graph.output(&gradient_name(name), gradient));
        }

        let (exact, data) = (exact_results(&both)?, both.data.borrow());
        let names = variables.iter().map(|(name, _)| &name[..]);
        compare_with_differences(&reference(loss_alone)?, &data, &exact, names)?;
        compare_with_engine(&both, &exact, Some(&forward))
    });
}

/// For each row of `table`, checks the outputs and the states of the graph that `build` makes.
#[track_caller]
pub fn check_graph<T: Debug>(table: impl IntoIterator<Item = T>, build: impl Fn(&Case, &T)) {
    report(table, |row| {
        let case = Case::new();
        build(&case, row);
        compare_with_engine(&case, &exact_results(&case)?, None)
    });
}

/// As [`check_graph`] in f32, on two to four workers. The seed also draws their shares, a strategy and
/// the setup.
#[track_caller]
pub fn check_split(seeds: impl IntoIterator<Item = u64>, build: impl Fn(&Case, u64) + Sync) {
    report(seeds, |&seed| {
        let built = || {
            let case = Case::new();
            build(&case, seed);
            case
        };
        let (case, random) = (built(), Random::new(seed.rotate_left(32)));
        let (program, exact) = (finish(&case)?, exact_results(&case)?);
        let allowed = allowances(&case, Pipeline::default(), &[Precision::F32])?.remove(0);
        let (split, setup) = (team::random_split(&program, &random), random.pick(&setups()));
        let all = team::run(setup, &split, built)?;
        // Workers must agree to the bit, as two runs must.
        all.iter()
            .try_for_each(|own| judge(&program, [all[0].clone(), own.clone()], &exact, &allowed))
            .map_err(|cause| format!("{cause}\n    on {setup:?} under {split:?}"))
    });
}

/// Every pair of one of `left` and one of `right`.
pub fn pairs<A: Clone, B: Clone>(
    left: impl IntoIterator<Item = A>,
    right: impl IntoIterator<Item = B>,
) -> Vec<(A, B)> {
    let right: Vec<_> = right.into_iter().collect();
    left.into_iter().flat_map(|a| right.iter().map(move |b| (a.clone(), b.clone()))).collect()
}

/// A row of a table that is code. It prints as its name.
#[derive(Clone, Copy)]
pub struct Named<F>(pub &'static str, pub F);

impl<F> Debug for Named<F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0)
    }
}

/// Tries every row, so that one run shows the pattern of a fault.
#[track_caller]
fn report<T: Debug>(table: impl IntoIterator<Item = T>, check: impl Fn(&T) -> Result<(), String>) {
    let (mut rows, mut failures) = (0, Vec::new());
    for row in table {
        rows += 1;
        let outcome =
            catch_unwind(AssertUnwindSafe(|| check(&row))).unwrap_or(Err("panicked".into()));
        failures.extend(outcome.err().map(|cause| format!("{row:?}: {cause}")));
    }
    assert!(rows > 0, "the table is empty");
    assert!(
        failures.is_empty(),
        "{} of {rows} cases failed:\n{}",
        failures.len(),
        failures.join("\n")
    );
}

fn finish(case: &Case) -> Result<Program, String> {
    case.graph.finish().map_err(|error| error.to_string())
}

/// A recorded program as the twin takes it: differentiated, but not optimised in any way.
fn reference(recorded: Program) -> Result<Program, String> {
    let lacks_twin = |_: &Program, node: &Node| twin::meaning(&node.op).is_none();
    let differentiated = decompose(recorded, lacks_twin).and_then(|it| differentiate(&it));
    differentiated.and_then(|it| decompose(it, lacks_twin)).map_err(|error| error.to_string())
}

fn evaluate(program: &Program, data: &Data) -> Values {
    twin::walk(program, |node, x| twin::evaluate(program, data, node, &x))
}

fn exact_results(case: &Case) -> Result<Results, String> {
    let program = reference(finish(case)?)?;
    let values = evaluate(&program, &case.data.borrow());
    Ok(device::results(&program)
        .into_iter()
        .map(|(name, id)| (name, values[id.0].clone()))
        .collect())
}

fn gradient_name(variable: &str) -> String {
    format!("gradient of {variable}")
}

/// Moves all `variables` a little in one random direction. The loss must change as the twin's
/// gradients say.
fn compare_with_differences<'a>(
    loss_alone: &Program,
    data: &Data,
    exact: &Results,
    variables: impl Iterator<Item = &'a str>,
) -> Result<(), String> {
    const STEP: f64 = 1e-7;
    let (random, mut moved) = (Random::new(u64::MAX), [data.clone(), data.clone()]);
    let (mut slope, mut squares) = (0.0, 0.0);
    for name in variables {
        let output = exact.get(&gradient_name(name));
        let gradient = |i: usize| output.map_or(0.0, |gradient| gradient[i]);
        let [ahead, behind] = moved.each_mut().map(|data| data.get_mut(name).unwrap());
        for i in 0..ahead.len() {
            let direction = f64::from(random.between(-1.0, 1.0));
            ahead[i] += STEP * direction;
            behind[i] -= STEP * direction;
            slope += gradient(i) * direction;
            squares += gradient(i) * gradient(i);
        }
    }
    let loss = loss_alone.outputs[0].1;
    let [ahead, behind] = moved.map(|data| evaluate(loss_alone, &data)[loss.0][0]);
    let measured = (ahead - behind) / (2.0 * STEP);
    if (measured - slope).abs() <= 1e-5 * squares.sqrt() + 1e-6 * (ahead.abs() + 0.1) {
        return Ok(());
    }
    Err(format!("the gradient rules give a slope of {slope}, and finite differences {measured}"))
}

/// How far the engine may be from the exact results with these passes, in each of `precisions`.
fn allowances(
    case: &Case,
    passes: Pipeline,
    precisions: &[Precision],
) -> Result<Vec<HashMap<String, Distance>>, String> {
    let backend = device::engine_with(setups()[0], passes).planning();
    let has_kernel = |program: &Program, node: &Node| {
        backend.runs_whole(program, node) && twin::meaning(&node.op).is_some()
    };
    let lowered = passes.prepare(&finish(case)?, |_, _| false);
    let lowered = lowered.and_then(|it| passes.lower(&it, Precision::F32, has_kernel));
    let (lowered, data) = (lowered.map_err(|error| error.to_string())?, case.data.borrow());
    let exact = evaluate(&lowered, &data);
    let allowed = |&precision: &Precision| {
        rounding::allowances(
            &choose_precision(lowered.clone(), precision),
            &data,
            &exact,
            precision,
        )
    };
    Ok(precisions.iter().map(allowed).collect())
}

/// Runs `case` on every setup, and also `part`, which is an earlier stage of the same graph. On the first
/// setup it also runs without each of the case's optional passes.
fn compare_with_engine(case: &Case, exact: &Results, part: Option<&Case>) -> Result<(), String> {
    let (mut first_fault, mut faulty_setups, mut tried) = (None, Vec::new(), 0);
    let mut compare = |passes: Pipeline, setups: &[_], precisions: &[Precision], label: &str| {
        for (&precision, allowed) in precisions.iter().zip(allowances(case, passes, precisions)?) {
            for &setup in setups.iter().filter(|it: &&Setup| !it.repeats_another(precision)) {
                tried += 1;
                let (mut engine, data) = (device::engine_with(setup, passes), case.data.borrow());
                let outcome = part.into_iter().chain([case]).try_for_each(|case| {
                    let runs = device::run_twice(&mut engine, &case.graph, &data, precision);
                    judge(&finish(case)?, runs.map_err(|error| error.to_string())?, exact, &allowed)
                });
                if let Err(cause) = outcome {
                    first_fault.get_or_insert(cause);
                    faulty_setups.push(format!("{setup:?}/{precision:?}{label}"));
                }
            }
        }
        Ok::<_, String>(())
    };
    let precisions = device::precisions(case.data.borrow().values().map(Vec::len).sum());
    compare(Pipeline::default(), &setups(), precisions, "")?;
    for &optimization in case.optional_passes() {
        let (passes, label) =
            (Pipeline::default().without(optimization), format!(" without {optimization:?}"));
        compare(passes, &setups()[..1], &[Precision::F32], &label)?;
    }
    first_fault.map_or(Ok(()), |cause| match faulty_setups.len() == tried {
        true => Err(format!("{cause}\n    on every setup")),
        false => Err(format!("{cause}\n    on {}", faulty_setups.join(" "))),
    })
}

fn judge(
    program: &Program,
    [first, second]: [Vec<Vec<f32>>; 2],
    exact: &Results,
    allowed: &HashMap<String, Distance>,
) -> Result<(), String> {
    for (((name, id), found), again) in device::results(program).into_iter().zip(first).zip(second)
    {
        let (what, exact, allowed) =
            (format!("`{name}` {}", program.ty(id)), &exact[&name], &allowed[&name]);
        if found.len() != exact.len() {
            return Err(format!("{what} has {} elements", found.len()));
        }
        let distance = Distance::between(found.iter().map(|&value| value.into()), exact);
        if !distance.is_within(allowed) {
            let at = distance.worst_index;
            return Err(format!(
                "{what} has {} for {:.7} at {at}; off by {:.1e} at worst and {:.1e} in the mean, \
                 where {:.1e} and {:.1e} are allowed",
                found[at],
                exact[at],
                distance.worst,
                distance.root_mean_square,
                allowed.worst,
                allowed.root_mean_square,
            ));
        }
        if let Some(at) = (0..found.len()).find(|&at| found[at].to_bits() != again[at].to_bits()) {
            return Err(format!(
                "{what} has {} at {at}, but {} in a second run",
                found[at], again[at]
            ));
        }
    }
    Ok(())
}

#[test]
fn the_bounds_refuse_an_error_of_one_part_in_ten_thousand() {
    let case = Case::new();
    case.graph.output("value", &case.conv(&case.input(&[2, 9, 9, 16]), 16, 5, 2));
    let program = finish(&case).unwrap();
    let mut wrong = exact_results(&case).unwrap();
    assert_eq!(compare_with_engine(&case, &wrong, None), Ok(()));
    let allowed = allowances(&case, Pipeline::default(), &[Precision::F32]).unwrap().remove(0);
    let runs = device::run_twice(
        &mut engine(setups()[0]),
        &case.graph,
        &case.data.borrow(),
        Precision::F32,
    );
    wrong.get_mut("value").unwrap()[100] += 1e-4;
    assert!(judge(&program, runs.unwrap(), &wrong, &allowed).is_err());
}
