use shardwise_graph::{ConvOptions, Expr};

use crate::harness::{CHANNELS, Case, check, pairs};

/// The images `[n, h, w, c]`, the output channels, the kernel, the stride and the padding.
type Geometry = ([usize; 4], usize, [usize; 2], [usize; 2], [usize; 2]);

#[track_caller]
fn check_convolutions(table: impl IntoIterator<Item = Geometry>) {
    check(table, |case, &(images, to, [h, w], stride, padding)| {
        let (x, from) = (case.input(&images), images[3]);
        x.conv2d(&case.weight(&[h, w, from, to], h * w * from), stride, padding)
    });
}

/// Each channel count as the input and as the output, with two partners each.
fn channel_pairs() -> impl Iterator<Item = (usize, usize)> {
    pairs(0..CHANNELS.len(), [3, 6])
        .into_iter()
        .map(|(i, shift)| (CHANNELS[i], CHANNELS[(i + shift) % CHANNELS.len()]))
}

#[test]
fn pointwise_with_any_channels() {
    check_convolutions(
        channel_pairs().map(|(from, to)| ([3, 3, 5, from], to, [1, 1], [1, 1], [0, 0])),
    );
    check_convolutions(
        channel_pairs().step_by(3).map(|(from, to)| ([2, 5, 6, from], to, [1, 1], [2, 2], [0, 0])),
    );
}

#[test]
fn three_by_three_with_any_channels() {
    check_convolutions(
        channel_pairs().map(|(from, to)| ([1, 4, 7, from], to, [3, 3], [1, 1], [1, 1])),
    );
    check_convolutions(
        channel_pairs().step_by(3).map(|(from, to)| ([3, 6, 5, from], to, [3, 3], [2, 2], [1, 1])),
    );
}

#[test]
fn any_kernel() {
    let kernels =
        [[5, 5], [7, 7], [11, 11], [1, 7], [7, 1], [1, 3], [3, 1], [2, 2], [4, 4], [2, 5]];
    let table = pairs(kernels, [(1, 3, 17), (2, 16, 5)]).into_iter();
    check_convolutions(table.map(|(kernel, (stride, from, to))| {
        ([1, 12, 13, from], to, kernel, [stride; 2], kernel.map(|size| size / 2))
    }));
}

#[test]
fn any_stride() {
    // A stride past the kernel skips pixels, and most leave a margin unread.
    let strides = [[2, 2], [3, 3], [4, 4], [1, 2], [2, 1], [3, 2], [1, 4]];
    let table = pairs(strides, [(1, 0), (2, 0), (3, 1), (5, 1)]).into_iter();
    check_convolutions(table.map(|(stride, (kernel, padding))| {
        ([3, 10, 11, 5], 17, [kernel; 2], stride, [padding; 2])
    }));
}

#[test]
fn any_padding() {
    let paddings = [[0, 0], [2, 2], [0, 1], [3, 0], [4, 5]];
    let table = pairs(paddings, [(1, 1), (3, 1), (3, 2), (2, 3)]).into_iter();
    check_convolutions(
        table.map(|(padding, (kernel, stride))| {
            ([2, 5, 4, 17], 5, [kernel; 2], [stride; 2], padding)
        }),
    );
}

#[test]
fn images_no_larger_than_the_kernel() {
    check_convolutions([
        ([1, 1, 1, 1], 1, [1, 1], [1, 1], [0, 0]),
        ([1, 1, 1, 64], 64, [3, 3], [1, 1], [1, 1]),
        ([7, 2, 2, 48], 33, [3, 3], [2, 2], [1, 1]),
        ([5, 1, 9, 16], 16, [3, 3], [1, 1], [1, 1]),
        ([5, 9, 1, 16], 16, [3, 3], [1, 1], [1, 1]),
        ([3, 5, 5, 3], 70, [5, 5], [1, 1], [0, 0]),
        ([2, 2, 3, 3], 64, [7, 7], [2, 2], [3, 3]),
    ]);
}

#[test]
fn first_layers() {
    check_convolutions([
        ([3, 28, 28, 1], 32, [3, 3], [1, 1], [1, 1]),
        ([2, 37, 32, 3], 64, [7, 7], [2, 2], [3, 3]),
        ([1, 47, 52, 3], 64, [11, 11], [4, 4], [2, 2]),
        ([2, 31, 31, 3], 32, [3, 3], [2, 2], [0, 0]),
    ]);
}

#[test]
fn several_blocks_and_tasks() {
    check_convolutions([
        ([1, 3, 4, 2100], 70, [1, 1], [1, 1], [0, 0]),
        ([2, 5, 5, 90], 33, [5, 5], [1, 1], [2, 2]),
        ([3, 41, 43, 17], 33, [1, 1], [1, 1], [0, 0]),
        ([5, 67, 63, 5], 17, [3, 3], [2, 2], [1, 1]),
        ([1, 5, 7, 33], 650, [1, 3], [1, 1], [0, 1]),
        ([2, 6, 6, 260], 130, [3, 3], [2, 2], [1, 1]),
    ]);
}

#[test]
fn winograd_shapes_with_many_channels() {
    let table = [
        ([1, 5, 5, 300], 130, 1),
        ([2, 8, 8, 300], 70, 1),
        ([2, 8, 7, 70], 260, 1),
        ([3, 8, 8, 128], 64, 1),
        ([2, 9, 6, 130], 48, 0),
        // In bf16 these pair an odd number of channels, and an odd number of squares.
        ([3, 10, 10, 131], 129, 1),
        ([5, 13, 13, 97], 112, 1),
    ];
    check_convolutions(
        table.map(|(images, to, padding)| (images, to, [3, 3], [1, 1], [padding; 2])),
    );
}

#[test]
fn winograd_shapes_with_many_tiles() {
    let table = [
        ([1, 40, 40, 32], 32, [1, 1]),
        ([2, 14, 14, 64], 64, [1, 1]),
        ([3, 13, 11, 33], 70, [1, 1]),
        ([1, 23, 18, 48], 33, [0, 0]),
        ([2, 10, 15, 32], 48, [2, 2]),
        ([1, 17, 17, 48], 32, [0, 4]),
        ([37, 5, 5, 32], 32, [1, 1]),
    ];
    check_convolutions(table.map(|(images, to, padding)| (images, to, [3, 3], [1, 1], padding)));
}

#[test]
fn winograd_shapes_of_five_by_five() {
    let table =
        [([1, 13, 13, 48], 64, [2, 2]), ([3, 9, 8, 33], 35, [0, 0]), ([2, 7, 10, 32], 32, [5, 1])];
    check_convolutions(table.map(|(images, to, padding)| (images, to, [5, 5], [1, 1], padding)));
}

#[test]
fn weights_that_are_inputs_or_computed() {
    check([1, 3], |case, &k| {
        case.input(&[2, 6, 6, 33]).conv2d(&case.input(&[k, k, 33, 48]), [1, 1], [1, 1])
    });
    check([1, 3], |case, &k| {
        let weight = case.weight(&[48, 33, k, k], 33 * k * k).permute([2, 3, 1, 0]).tanh();
        case.input(&[2, 6, 6, 33]).conv2d(&weight, [1, 1], [1, 1])
    });
}

/// The images, the output channels, the groups, the kernel and the other settings.
type Form = ([usize; 4], usize, usize, [usize; 2], ConvOptions);

fn options() -> ConvOptions {
    ConvOptions::default()
}

fn convolve(case: &Case, x: &Expr, &(_, to, groups, [h, w], options): &Form) -> Expr {
    let from = x.channels() / groups;
    x.conv2d_with(&case.weight(&[h, w, from, to], h * w * from), options.groups(groups))
}

#[track_caller]
fn check_forms(table: impl IntoIterator<Item = Form>) {
    check(table, |case, form| convolve(case, &case.input(&form.0), form));
}

/// Kernels whose taps and strides share a factor, or share none, or miss some pixels altogether.
fn dilated_windows() -> [([usize; 2], ConvOptions); 7] {
    [
        ([3, 3], options().dilation(2).padding(2)),
        ([3, 3], options().dilation([1, 3]).stride(2).uneven_padding([0, 4], [1, 0])),
        ([2, 3], options().dilation([3, 2]).stride(2).padding(1)),
        ([3, 4], options().dilation([2, 4]).stride([3, 6]).padding([0, 5])),
        ([1, 2], options().dilation(5).stride([2, 1])),
        ([3, 3], options().dilation(12).padding(12)),
        ([4, 5], options().dilation([1, 2]).stride([1, 3]).uneven_padding([3, 0], [0, 7])),
    ]
}

#[test]
fn forms_with_dilation() {
    let table = pairs(dilated_windows(), [(3, 17), (33, 5)]).into_iter();
    check_forms(table.map(|((kernel, it), (from, to))| ([3, 9, 11, from], to, 1, kernel, it)));
    check_forms([([1, 6, 5, 300], 70, 1, [3, 3], options().dilation(2).padding(2))]);
}

#[test]
fn forms_with_uneven_padding() {
    check_forms([
        ([2, 6, 6, 5], 17, 1, [3, 3], options().stride(2).uneven_padding(0, 1)),
        ([2, 4, 5, 17], 5, 1, [1, 1], options().uneven_padding(0, [2, 1])),
        ([2, 4, 5, 17], 5, 1, [1, 1], options().stride(2).uneven_padding(0, 4)),
        // Winograd's way.
        ([2, 10, 11, 32], 32, 1, [3, 3], options().uneven_padding([2, 0], [0, 3])),
    ]);
}

#[test]
fn forms_with_groups() {
    // Wide groups, bundles with a shorter last one, one bundle, and several outputs for each channel.
    let channels = [(34, 40, 2), (20, 20, 5), (6, 9, 3), (11, 22, 11), (12, 4, 4)];
    let windows = [([3, 3], options().padding(1)), ([2, 1], options().dilation(2).stride(2))];
    let table = pairs(channels, windows).into_iter();
    check_forms(
        table.map(|((from, to, groups), (kernel, it))| ([2, 5, 6, from], to, groups, kernel, it)),
    );
}

#[test]
fn forms_that_are_transposed() {
    let windows = [
        ([2, 2], options().stride(2)),
        ([3, 3], options().stride(2).padding(1).output_padding(1)),
        ([3, 3], options().padding([1, 2])),
        ([1, 2], options().stride(3).output_padding([2, 0])),
        ([3, 2], options().stride([1, 2]).dilation(3).output_padding(2).uneven_padding(0, 3)),
    ];
    let channels = [(17, 5, 1), (6, 9, 3), (19, 19, 19)];
    check(pairs(windows, channels), |case, &(([h, w], options), (from, to, groups))| {
        let weight = case.weight(&[h, w, to / groups, from], h * w * from / groups);
        let y = case.input(&[2, 4, 5, from]).conv_transpose2d(&weight, options.groups(groups));
        &y + case.bias(&y)
    });
}

#[test]
fn forms_over_sequences() {
    let windows = [
        (4, options().uneven_padding(3, 0)),
        (3, options().dilation(4).padding(4)),
        (10, options().stride(5)),
        (31, options().padding(15)),
    ];
    let layers = [([3, 40, 5], 1), ([2, 600, 3], 3)];
    check(pairs(windows, layers), |case, &((kernel, options), (shape, groups))| {
        let weight =
            || case.weight(&[kernel, shape[2] / groups, shape[2]], kernel * shape[2] / groups);
        let y = case.input(&shape).conv1d(&weight(), options.groups(groups));
        y.conv_transpose1d(&weight(), options.groups(groups))
    });
}

fn depthwise(images: [usize; 4], kernel: [usize; 2], options: ConvOptions) -> Form {
    (images, images[3], images[3], kernel, options)
}

#[test]
fn depthwise_with_any_channels() {
    let table = pairs([2, 8, 17, 48, 530], [1, 2]).into_iter();
    check_forms(
        table.map(|(c, stride)| {
            depthwise([2, 4, 9, c], [3, 3], options().stride(stride).padding(1))
        }),
    );
}

#[test]
fn depthwise_with_any_window() {
    check_forms(pairs([1, 2, 4, 5, 6, 7, 9], [1, 2, 3]).into_iter().map(|(kernel, stride)| {
        let options = options().stride(stride).padding([1, kernel / 2]);
        depthwise([2, 5, 19, 8], [kernel.min(5), kernel], options)
    }));
    check_forms(
        dilated_windows().map(|(kernel, options)| depthwise([2, 9, 21, 5], kernel, options)),
    );
}

#[test]
fn depthwise_on_tiny_and_large_images() {
    check_forms([
        depthwise([1, 1, 1, 16], [3, 3], options().padding(1)),
        depthwise([5, 2, 2, 24], [7, 7], options().padding(3).stride(2)),
        depthwise([2, 3, 1, 3], [3, 3], options().padding([5, 4])),
        depthwise([3, 23, 29, 40], [3, 3], options().padding(1)),
        depthwise([1, 3, 530, 17], [3, 5], options().padding(2).stride([1, 2])),
    ]);
}

#[test]
fn depthwise_between_norms_and_activations() {
    check(pairs([16, 21], [1, 2]), |case, &(channels, stride)| {
        let form = depthwise([2, 6, 9, channels], [3, 3], options().stride(stride).padding(1));
        let x = case.batch_norm(&case.conv(&case.input(&[2, 6, 9, 3]), channels, 1, 1)).relu();
        let y = case.batch_norm(&convolve(case, &x, &form)).silu();
        let z = convolve(case, &y, &form);
        &z + case.bias(&z)
    });
}
