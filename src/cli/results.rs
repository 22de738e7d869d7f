//! Each command's result, as people read it.

use crate::jobs::{
    Baseline, Benchmark, ClassScore, Evaluation, Export, ExportedAxis, ExportedTensor, Generation,
    Hardware, Predictions, Summary,
};
use shardwise_learner::units::{bytes, count, duration, number, percent};

/// Of more classes, the table shows those with the lowest F1.
const MAX_CLASSES: usize = 20;

pub fn summary(summary: &Summary) -> String {
    let Summary { steps, best_step, seconds, train_loss, out, .. } = summary;
    let noun = if *steps == 1 { "step" } else { "steps" };
    let mut text = format!("{} {noun} in {}", count(*steps), duration(*seconds));
    if best_step != steps {
        text += &format!(", keeping the best weights, of step {}", count(*best_step));
    }
    text += &format!(": training loss {train_loss:.4}");
    text.extend(summary.val_loss.map(|loss| format!(", validation loss {loss:.4}")));
    text.extend(summary.val_accuracy.map(|it| format!(", validation accuracy {}", percent(it))));
    text.extend(summary.balanced_accuracy.map(|it| format!(", balanced {}", percent(it))));
    text.extend(summary.val_rmse.map(|it| format!(", validation RMSE {}", number(it))));
    text.extend(
        summary.start_val_loss.map(|it| format!("\nbefore training: validation loss {it:.4}")),
    );
    text.extend(summary.baseline.as_ref().map(|it| format!("\n{}", baseline(it))));
    if summary.workers > 1 {
        let (sent, waited) = (bytes(summary.bytes_sent), duration(summary.seconds_waiting));
        text += &format!("\nworker 0 of {} sent {sent} and waited {waited}", summary.workers);
    }
    for (name, value) in summary.fit.iter().flat_map(|fit| fit.terms()) {
        text += &format!("\n{:>14}  {name}", number(value));
    }
    format!("{text}\nreport: {}\n", out.join("report.html").display())
}

pub fn evaluation(evaluation: &Evaluation) -> String {
    let mut text = format!("loss {:.4}", evaluation.loss);
    text.extend(evaluation.perplexity.map(|it| format!(", perplexity {it:.2}")));
    text.extend(evaluation.accuracy.map(|it| format!(", accuracy {}", percent(it))));
    text.extend(evaluation.balanced_accuracy.map(|it| format!(", balanced {}", percent(it))));
    text.extend(evaluation.rmse.map(|it| format!(", RMSE {}", number(it))));
    let unit = if evaluation.is_of_windows { "windows" } else { "samples" };
    let (samples, baseline) = (count(evaluation.samples), baseline(&evaluation.baseline));
    format!("{text} on {samples} {unit}\n{baseline}\n{}", classes(&evaluation.per_class))
}

fn baseline(baseline: &Baseline) -> String {
    let answer = match (baseline.accuracy, baseline.rmse) {
        (Some(_), _) => "the commonest class",
        (_, Some(_)) => "the mean",
        _ => "the tokens' frequencies",
    };
    let mut text = format!("baseline, {answer}: loss {:.4}", baseline.loss);
    text.extend(baseline.perplexity.map(|it| format!(", perplexity {it:.2}")));
    text.extend(baseline.accuracy.map(|it| format!(", accuracy {}", percent(it))));
    text.extend(baseline.balanced_accuracy.map(|it| format!(", balanced {}", percent(it))));
    text.extend(baseline.rmse.map(|it| format!(", RMSE {}", number(it))));
    text
}

fn classes(all: &[ClassScore]) -> String {
    if all.is_empty() {
        return String::new();
    }
    let (mut shown, mut heading) = (Vec::from_iter(all), "class".to_string());
    if all.len() > MAX_CLASSES {
        shown.sort_by(|a, b| a.f1.total_cmp(&b.f1));
        shown.truncate(MAX_CLASSES);
        heading = format!("class (the worst {MAX_CLASSES} of {}; --json has all)", all.len());
    }
    let mut text = format!("\n  samples  precision   recall       F1  {heading}\n");
    for class in shown {
        let [precision, recall, f1] = [class.precision, class.recall, class.f1].map(percent);
        let (samples, label) = (count(class.samples as u64), class.label.replace('\n', "\\n"));
        text += &format!("{samples:>9}  {precision:>9}  {recall:>7}  {f1:>7}  {label}\n");
    }
    text
}

pub fn predictions(all: &Predictions) -> String {
    if let Some(out) = &all.out {
        let noun = if all.count == 1 { "prediction" } else { "predictions" };
        return format!("{} {noun} in {}\n", count(all.count as u64), out.display());
    }
    let lines = all.predictions.iter().map(|it| {
        let mut text = it.file.display().to_string();
        text.extend(it.line.map(|line| format!(":{line}")));
        text.extend(it.index.map(|index| format!("[{index}]")));
        text.extend(it.id.as_ref().map(|id| format!(" ({id})")));
        text.extend(it.value.map(|value| format!(": {value:?}")));
        text.extend(it.label.as_ref().map(|label| format!(": {label}")));
        text.extend(it.probability.map(|probability| format!(" ({})", percent(probability))));
        text.extend(it.probabilities.iter().map(|it| format!(" {it:.4}")));
        text.replace('\n', "\\n") + "\n"
    });
    lines.collect()
}

/// The text itself has been printed as it came.
pub fn generation(generation: &Generation) -> String {
    let Generation { tokens, tokens_per_second, .. } = generation;
    let end = if generation.reached_end { ", to the end of the text" } else { "" };
    let share = generation.peak_tokens_per_second.map(|peak| 100.0 * tokens_per_second / peak);
    let share = share.map(|it| format!(" ({it:.0}% of what the memory's bandwidth allows)"));
    let (tokens, share) = (count(*tokens as u64), share.unwrap_or_default());
    format!("{tokens} tokens at {tokens_per_second:.1} tokens/s{share}{end}")
}

pub fn export(export: &Export) -> String {
    let mut text = format!("wrote {}", export.out.display());
    text.extend(export.external_data.as_ref().map(|it| format!(" and {}", it.display())));
    text += &format!(": {}, {}, opset {}\n", export.model, bytes(export.bytes), export.opset);
    let size = |axis: &ExportedAxis| match axis {
        ExportedAxis::Fixed(size) => size.to_string(),
        ExportedAxis::Free(name) => name.to_string(),
    };
    for (role, tensors) in [("input", &export.inputs), ("output", &export.outputs)] {
        for ExportedTensor { name, dtype, shape, .. } in tensors {
            let shape = shape.iter().map(size).collect::<Vec<_>>().join(", ");
            text += &format!("{role:<6}  {name}: {dtype} [{shape}]\n");
        }
    }
    text
}

pub fn benchmark(benchmark: &Benchmark) -> String {
    let Benchmark { step_seconds, samples_per_second, gflops, peak_gflops, .. } = benchmark;
    let speed = match benchmark.tokens_per_second {
        Some(tokens) => format!("{tokens:.0} tokens/s"),
        None => format!("{samples_per_second:.1} samples/s"),
    };
    let memory = benchmark.peak_memory_bytes.map(|peak| format!(", peak memory {}", bytes(peak)));
    let simulated = benchmark.simulated_threads.map(|it| format!(", simulated for {it} threads"));
    format!(
        "{:.2} ms a step, {speed}, {gflops:.0} GFLOP/s ({} of the peak, {peak_gflops:.0}){}\n",
        step_seconds * 1e3,
        percent(gflops / peak_gflops),
        memory.or(simulated).unwrap_or_default(),
    )
}

pub fn hardware(hardware: &Hardware) -> String {
    let Hardware { cpu, threads, isa, cuda, .. } = hardware;
    let bf16 = if hardware.fast_bf16 {
        "has instructions of its own"
    } else {
        "works, but brings no speed"
    };
    let (version, memory) = (env!("CARGO_PKG_VERSION"), bytes(hardware.available_memory_bytes));
    let cuda = cuda.to_string().trim_end().replace('\n', "\n           ");
    format!(
        "shardwise  {version}\ncpu        {cpu}\nthreads    {threads}\nkernels    {isa}\n\
         bf16       {bf16}\nmemory     {memory} available\ncuda       {cuda}\n"
    )
}

pub fn explanation(explanation: &crate::jobs::Explanation) -> String {
    match explanation.timeline {
        Some(_) => explanation.to_string(),
        None => format!("{explanation}Add -o FILE to write the strategy and its timeline.\n"),
    }
}
