//! The transfer of one file, which goes on where it broke off and is checked at its end.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use url::Url;

use super::cache::{self, unwritable};
use super::client::{Client, Metadata, SHA256_DIGITS, shown};
use super::retry::{Failure, retry};

const BUFFER_BYTES: usize = 1 << 18;

/// Sees to it that `blob` holds `file`. It grows in `partial`, which an earlier try may have left.
pub(super) fn fetch(
    client: &Client,
    metadata: &Metadata,
    file: &str,
    blob: &Path,
    partial: &Path,
) -> Result<(), String> {
    if mismatch(blob, metadata).is_ok_and(|mismatch| mismatch.is_none()) {
        return Ok(());
    }
    let url = client.url(&metadata.commit, file);
    let failed = |error| unwritable(partial, &error);
    let mut has_started_over = false;
    loop {
        let output =
            cache::write(partial, |it| File::options().create(true).append(true).open(it))?;
        let furthest = output.metadata().map_err(failed)?.len();
        let size = metadata.size;
        let mut transfer = Transfer { client, url: &url, file, size, partial, output, furthest };
        retry(|| transfer.go_on())?;
        transfer.output.sync_all().map_err(failed)?;
        let Some(mismatch) = mismatch(partial, metadata).map_err(failed)? else {
            return fs::rename(partial, blob).map_err(failed);
        };
        fs::remove_file(partial).map_err(failed)?;
        if has_started_over {
            let url = shown(&url);
            return Err(format!(
                "{url} arrived damaged twice: {mismatch}; check any proxy or mirror"
            ));
        }
        has_started_over = true;
    }
}

struct Transfer<'a> {
    client: &'a Client,
    url: &'a Url,
    file: &'a str,
    size: Option<u64>,
    partial: &'a Path,
    output: File,
    /// The most bytes that `output` has held. A server that ignores ranges starts from 0 each time.
    furthest: u64,
}

impl Transfer<'_> {
    /// Appends what is missing, with one request.
    fn go_on(&mut self) -> Result<(), Failure> {
        let failed = |error| Failure::Permanent(unwritable(self.partial, &error));
        let mut length = self.output.metadata().map_err(failed)?.len();
        if self.size.is_some_and(|size| length >= size) {
            return Ok(());
        }
        let response = self.client.get(self.url, length)?;
        let range = response.header("content-range").unwrap_or_default();
        if !range.starts_with(&format!("bytes {length}-")) {
            self.output.set_len(0).map_err(failed)?;
            length = 0;
            if response.status() == 206 {
                let cause = format!("{} gave another range than was asked for", shown(self.url));
                return Err(Failure::Transient(cause, None));
            }
        }

        // One byte more than is due shows a body that is too long, without filling the disk.
        let most = self.size.map_or(u64::MAX, |size| (size - length).saturating_add(1));
        let (mut body, bar) = (response.into_reader().take(most), self.progress_bar(length));
        let mut buffer = vec![0; BUFFER_BYTES];
        let cause = loop {
            match body.read(&mut buffer) {
                Ok(0) if self.size.is_none_or(|size| length >= size) => return Ok(()),
                Ok(0) => break "it ended early".to_owned(),
                Ok(count) => {
                    self.output.write_all(&buffer[..count]).map_err(failed)?;
                    length += count as u64;
                    bar.set_position(length);
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => break error.to_string(),
            }
        };
        let whole = self.size.map_or_else(String::new, |size| format!(" of {size}"));
        let cause = format!("{} broke off after {length}{whole} bytes ({cause})", shown(self.url));
        if length <= self.furthest {
            return Err(Failure::Transient(cause, None));
        }
        self.furthest = length;
        Err(Failure::Progressed(cause))
    }

    fn progress_bar(&self, start: u64) -> ProgressBar {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}");
        (self.size.map_or_else(ProgressBar::hidden, ProgressBar::new))
            .with_style(style.expect("the template is well formed"))
            .with_message(self.file.to_owned())
            .with_position(start)
            .with_finish(ProgressFinish::AndClear)
    }
}

/// How the file at `path` differs from what the hub says of it.
fn mismatch(path: &Path, metadata: &Metadata) -> io::Result<Option<String>> {
    let length = fs::metadata(path)?.len();
    if let Some(size) = metadata.size.filter(|&size| size != length) {
        return Ok(Some(format!("its length is not {size} bytes")));
    }
    let Some(hash) = &metadata.hash else { return Ok(None) };
    let sha1 = |prefix: &str| digest(Context::new(&SHA1_FOR_LEGACY_USE_ONLY), prefix, path);
    let matches = match hash.len() {
        SHA256_DIGITS => digest(Context::new(&SHA256), "", path)? == *hash,
        // Git hashes a header with the content. A mirror that tags files itself knows of none.
        _ => sha1(&format!("blob {length}\0"))? == *hash || sha1("")? == *hash,
    };
    Ok((!matches).then(|| format!("its hash is not {hash}")))
}

/// The hash of `prefix` and the file at `path`, in hexadecimal.
fn digest(mut hasher: Context, prefix: &str, path: &Path) -> io::Result<String> {
    hasher.update(prefix.as_bytes());
    let (mut file, mut buffer) = (File::open(path)?, vec![0; BUFFER_BYTES]);
    while let count @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..count]);
    }
    Ok(hasher.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}
