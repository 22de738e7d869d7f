//! Changes tags of a TIFF's first image, in memory.

use tiff::tags::{Tag, Type};

/// Gives each tag that is present one new value. `None` if the directory is cut short.
pub(super) fn retag(file: &mut [u8], changes: &[(Tag, u32)]) -> Option<()> {
    let is_big_endian = file.starts_with(b"MM");
    let number = |bytes: &[u8]| {
        let add = |sum: u64, &byte: &u8| sum << 8 | u64::from(byte);
        if is_big_endian { bytes.iter().fold(0, add) } else { bytes.iter().rfold(0, add) }
    };
    let put = |field: &mut [u8], value: u32| {
        field.copy_from_slice(&u64::from(value).to_le_bytes()[..field.len()]);
        if is_big_endian {
            field.reverse();
        }
    };
    // BigTIFF has wider offsets and counts.
    let (word, count_len) = if number(file.get(2..4)?) == 43 { (8, 8) } else { (4, 2) };
    let start = usize::try_from(number(file.get(word..2 * word)?)).ok()?;
    let (count, entries) = file.get_mut(start..)?.split_at_mut_checked(count_len)?;
    for entry in entries.chunks_exact_mut(4 + 2 * word).take(number(count) as usize) {
        let tag = number(&entry[..2]);
        if let Some(&(_, value)) = changes.iter().find(|it| u64::from(it.0.to_u16()) == tag) {
            put(&mut entry[2..4], Type::LONG.to_u16().into());
            put(&mut entry[4..4 + word], 1);
            put(&mut entry[4 + word..][..4], value);
        }
    }
    Some(())
}
