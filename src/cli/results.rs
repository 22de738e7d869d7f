//! Each command's result, as people read it.

use crate::jobs::{Benchmark, Evaluation, Generation, Hardware, Predictions, Summary};
use shardwise_train::units::{bytes, count, duration, number, percent};

pub fn summary(summary: &Summary) -> String {
    let Summary { steps, seconds, train_loss, out, .. } = summary;
    let mut text =
        format!("{} steps in {}: training loss {train_loss:.4}", count(*steps), duration(*seconds));
    text.extend(summary.val_loss.map(|loss| format!(", validation loss {loss:.4}")));
    text.extend(summary.val_accuracy.map(|it| format!(", validation accuracy {}", percent(it))));
    text.extend(summary.val_rmse.map(|it| format!(", validation RMSE {}", number(it))));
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
    let accuracy =
        evaluation.accuracy.map(|it| format!(", accuracy {}", percent(it))).unwrap_or_default();
    let rmse = evaluation.rmse.map(|it| format!(", RMSE {}", number(it))).unwrap_or_default();
    let (loss, samples) = (evaluation.loss, count(evaluation.samples));
    match evaluation.perplexity {
        Some(perplexity) => {
            format!("loss {loss:.4}, perplexity {perplexity:.2} on {samples} windows\n")
        }
        None => format!("loss {loss:.4}{accuracy}{rmse} on {samples} samples\n"),
    }
}

pub fn predictions(all: &Predictions) -> String {
    let lines = all.predictions.iter().map(|it| {
        let mut text = it.file.display().to_string();
        text.extend(it.line.map(|line| format!(":{line}")));
        text.extend(it.index.map(|index| format!("[{index}]")));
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
    let share = share.map(|it| format!(" ({it:.0}% of the speed of reading the weights)"));
    let (tokens, share) = (count(*tokens as u64), share.unwrap_or_default());
    format!("{tokens} tokens at {tokens_per_second:.1} tokens/s{share}{end}")
}

pub fn benchmark(benchmark: &Benchmark) -> String {
    let Benchmark { step_seconds, samples_per_second, gflops, peak_gflops, .. } = benchmark;
    let speed = match benchmark.tokens_per_second {
        Some(tokens) => format!("{tokens:.0} tokens/s"),
        None => format!("{samples_per_second:.1} samples/s"),
    };
    let memory = benchmark.peak_memory_bytes.map(|peak| format!(", peak memory {}", bytes(peak)));
    format!(
        "{:.2} ms a step, {speed}, {gflops:.0} GFLOP/s ({} of the peak, {peak_gflops:.0}){}\n",
        step_seconds * 1e3,
        percent(gflops / peak_gflops),
        memory.unwrap_or_default(),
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
