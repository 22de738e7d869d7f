//! Times loading on one thread: `load_speed DATA [SIZE] [AUGMENTATION]`.

use std::time::Instant;

use shardwise_data::images::{Dataset, Loader};
use shardwise_data::{LoaderOptions, Result, Split};

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let start = Instant::now();
    let data =
        arguments.first().map_or_else(|| Ok(Dataset::embedded()), |p| Dataset::open(p, 0))?;
    let size = arguments.get(1).map_or(Ok(data.suggested_size()), |text| text.parse())?;
    let augmentation = arguments.get(2).map_or(Ok(data.suggested_augmentation()), |t| t.parse())?;
    println!("opened {data:?} in {:.0?}", start.elapsed());
    data.skipped().iter().for_each(|skipped| println!("left out {skipped}"));

    let start = Instant::now();
    let preprocessing = data.preprocessing(size, data.channels())?;
    println!("derived {preprocessing:?} in {:.0?}", start.elapsed());

    let mut options = LoaderOptions::train(32, 0);
    (options.epochs, options.threads) = (Some(3), 0);
    let mut loader = Loader::new(&data, &preprocessing, augmentation, &options)?;
    let (mut start, mut times) = (Instant::now(), Vec::new());
    while let Some(batch) = loader.next_batch()? {
        times.push(start.elapsed() / batch.global_len as u32);
        batch.skipped.iter().for_each(|skipped| println!("left out {skipped}"));
        start = Instant::now();
    }
    times.sort();
    let (median, count) = (times[times.len() / 2], data.len(Split::Train));
    println!("{count} images with {augmentation}: {median:.2?} each, in the median batch");
    Ok(())
}
