// Heads that bring images and weights into the form that cuDNN is given, and a gradient back.
#pragma once
#include "heads.cuh"

// Along one axis, position `i` of the folded tensor holds `span` positions of the plain one, from
// `i · step − margin` on, side by side as channels.
struct FoldedAxis {
    i64 size, span, step, margin;
    i64 plain_size, plain_stride;
};

// Reads images with any strides. What lies outside them, or past their channels, is zero.
template <int N, class T> struct Fold : Link {
    const T* plain;
    i64 image_stride, channels, channel_stride;
    FoldedAxis down, across;

    // Where each lane's channel lies from the corner of its pixel.
    struct Lanes {
        int down[N], across[N];
        i64 offset[N];
    };

    DEVICE Lanes start(i64 column) const {
        Lanes lanes;
        EACH_LANE {
            u32 pixel = u32(column + i) / u32(channels), channel = u32(column + i) % u32(channels);
            int below = pixel / u32(across.span), beside = pixel % u32(across.span);
            lanes.offset[i] = below * down.plain_stride + beside * across.plain_stride + channel * channel_stride;
            lanes.down[i] = below < down.span ? below : -(1 << 30);
            lanes.across[i] = beside;
        }
        return lanes;
    }
    FETCH {
        Pixel at = Pixel::of(row, down.size, across.size);
        int top = at.down * int(down.step) - int(down.margin), left = at.across * int(across.step) - int(across.margin);
        i64 corner = at.image * image_stride + top * down.plain_stride + left * across.plain_stride;
        Pack<T, N> elements;
        EACH_LANE {
            bool inside = u32(top + kept.down[i]) < u32(down.plain_size) && u32(left + kept.across[i]) < u32(across.plain_size);
            elements[i] = inside ? plain[corner + kept.offset[i]] : T{};
        }
        return elements;
    }
    APPLY { v = widen(fetched); }
};

// Reads a folded filter `[outputs, h, w, c]` as the weight `[kernel h, kernel w, inputs, outputs]`.
template <int N, class T> struct Unfold : Link {
    const T* filter;
    i64 output_stride, filter_width, filter_channels;
    i64 kernel_width, inputs, span_down, span_across;

    FETCH {
        Pixel at = Pixel::of(row, kernel_width, inputs);
        int down = at.image, across = at.down, input = at.across;
        i64 tap = down / int(span_down) * filter_width + across / int(span_across);
        i64 channel = (down % int(span_down) * span_across + across % int(span_across)) * inputs + input;
        Pack<T, N> elements;
        EACH_LANE elements[i] = filter[(column + i) * output_stride + tap * filter_channels + channel];
        return elements;
    }
    APPLY { v = widen(fetched); }
};
