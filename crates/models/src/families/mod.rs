//! The registry of families. To add one, write its file in this folder and give it a line below.
//!
//! `cargo fmt` does not see modules that a macro declares, so run `rustfmt` on these files.

#[macro_use]
mod registry;
mod tabular;

pub use tabular::Tabular;

families! {
    // The file, and for each size its variant of `Architecture` and its `image::Spec`. The first
    // is what `train` takes by default.
    images {
        convnet: ConvNet = SPEC;
        alexnet: AlexNet = SPEC;
        vgg: Vgg16 = VGG_16;
        inception: InceptionV3 = SPEC;
        densenet: DenseNet121 = DENSENET_121;
        resnet: ResNet18 = RESNET_18, ResNet50 = RESNET_50, ResNet101 = RESNET_101;
    }
    // The file, which has a `language::Family` named `FAMILY`, and its config. The first stays
    // first: it is the family of stored runs that name none.
    language {
        gpt2: Gpt2;
        opt: Opt;
        llama: Llama;
    }
}
