//! Bulk copies by a vector loop, in place of `memcpy`.
//!
//! From a few KB, glibc's `memcpy` uses `rep movsb`, which on AMD's Zen 3 can be several times slower
//! than a loop.

/// Shorter copies go to `memcpy`, which makes them with a few vectors itself.
const SHORT: usize = 256;
/// Vectors in one turn of the loop.
const UNROLL: usize = 4;
const CACHE_LINE: usize = 64;

/// Copies `from` into `to`. Panics unless they have the same length.
#[doc(hidden)]
pub fn copy(from: &[u8], to: &mut [u8]) {
    assert_eq!(from.len(), to.len(), "a copy needs equal lengths");
    if from.len() < SHORT {
        return to.copy_from_slice(from);
    }
    widest(from, to);
}

#[cfg(target_arch = "x86_64")]
fn widest(from: &[u8], to: &mut [u8]) {
    use std::arch::x86_64::{
        __m128i, __m256i, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256,
    };

    /// From this many bytes, a copy would not stay in the cache. So it is stored past it, which saves
    /// reading each line that it overwrites.
    const STREAMED: usize = 8 << 20;

    // AVX-512 is no faster, since the caches set the pace.
    #[target_feature(enable = "avx")]
    fn avx(from: &[u8], to: &mut [u8]) {
        if from.len() < STREAMED {
            return by_vectors::<__m256i>(from, to);
        }
        let (head, body, tail) = bytemuck::pod_align_to_mut::<_, __m256i>(to);
        let (first, rest) = from.split_at(head.len());
        let (middle, last) = rest.split_at(size_of_val(body));
        head.copy_from_slice(first);
        tail.copy_from_slice(last);
        for (to, from) in body.iter_mut().zip(middle.chunks_exact(size_of::<__m256i>())) {
            // SAFETY: each is one vector, `to` is aligned, and the fence below precedes its next use.
            unsafe { _mm256_stream_si256(to, _mm256_loadu_si256(from.as_ptr().cast())) };
        }
        _mm_sfence();
    }
    if is_x86_feature_detected!("avx") {
        // SAFETY: it needs only AVX, which was detected above.
        unsafe { avx(from, to) }
    } else {
        by_vectors::<__m128i>(from, to);
    }
}

#[cfg(target_arch = "aarch64")]
fn widest(from: &[u8], to: &mut [u8]) {
    by_vectors::<std::arch::aarch64::uint8x16_t>(from, to);
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn widest(from: &[u8], to: &mut [u8]) {
    by_vectors::<u128>(from, to);
}

/// `V` is a vector of integers, for which any bits are valid.
#[inline(always)]
fn by_vectors<V: Copy>(from: &[u8], to: &mut [u8]) {
    let (len, width) = (from.len(), size_of::<V>());
    assert!(len == to.len() && len >= CACHE_LINE && CACHE_LINE.is_multiple_of(width));
    let (from, to) = (from.as_ptr(), to.as_mut_ptr());
    // SAFETY: `from` is `len` long, and each use below has `at + width <= len`.
    let load = |at: usize| unsafe { from.add(at).cast::<V>().read_unaligned() };
    // SAFETY: `to` is `len` long, and each use below has `at + width <= len`.
    let store = |at: usize, vector| unsafe { to.add(at).cast::<V>().write_unaligned(vector) };
    let one = |at| store(at, load(at));
    // The first and last vectors overlap their neighbours, so that all other stores are aligned.
    (0..CACHE_LINE).step_by(width).for_each(one);
    let mut at = to.addr().wrapping_neg() % CACHE_LINE;
    while at + UNROLL * width <= len {
        let vectors: [V; UNROLL] = std::array::from_fn(|index| load(at + index * width));
        (0..UNROLL).for_each(|index| store(at + index * width, vectors[index]));
        at = opaque(at + UNROLL * width);
    }
    while at + width <= len {
        one(at);
        at = opaque(at + width);
    }
    one(len - width);
}

/// Hides a loop's stride from the compiler, which would otherwise replace the loop by `memcpy`.
#[inline(always)]
fn opaque(at: usize) -> usize {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: the assembly is only a comment, so it leaves `at` and all else as they are.
    unsafe {
        let mut at = at;
        std::arch::asm!("/* {0} */", inout(reg) at, options(nomem, nostack, preserves_flags));
        at
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    std::hint::black_box(at)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(copy: fn(&[u8], &mut [u8]), lengths: impl Iterator<Item = usize>) {
        let source: Vec<_> = (0..6000).map(|i| (i % 251) as u8).collect();
        for len in lengths {
            for start in 0..65 {
                let (from, mut got) = (&source[start / 2..][..len], vec![255; len + 130]);
                let mut wanted = got.clone();
                wanted[start..][..len].copy_from_slice(from);
                copy(from, &mut got[start..][..len]);
                assert_eq!(got, wanted, "{len} bytes at {start}");
            }
        }
    }

    #[test]
    fn every_length_and_alignment_is_copied_and_nothing_beside() {
        check(copy, (0..600).chain([4096, 5003]));
        // The narrower vectors of other processors.
        check(by_vectors::<[u8; 16]>, CACHE_LINE..250);
    }

    #[test]
    fn a_copy_too_large_for_the_cache_arrives_whole() {
        let from: Vec<_> = (0..9_000_001).map(|i| (i % 251) as u8).collect();
        let mut to = vec![255; from.len() + 4];
        copy(&from, &mut to[3..][..from.len()]);
        assert!(to == [&[255; 3][..], &from, &[255]].concat());
    }

    #[test]
    #[should_panic(expected = "equal lengths")]
    fn unequal_lengths_are_refused() {
        copy(&[0; 1000], &mut [0; 999]);
    }
}
