//! The registry of families. To add one, write its file in this folder and give it a line below.
//!
//! `cargo fmt` does not see modules that a macro declares, so run `rustfmt` on these files.

#[macro_use]
mod registry;
mod tabular;

pub use tabular::{Ensemble, Tabular};

families! {
    // The file, and for each size its variant of `Architecture` and its `image::Spec`. The first
    // is what `train` takes by default.
    images {
        convnet: ConvNet = SPEC;
        alexnet: AlexNet = SPEC;
        vgg: Vgg16 = VGG_16;
        inception: InceptionV3 = SPEC;
        densenet: DenseNet121 = DENSENET_121;
        resnet: ResNet18 = RESNET_18, ResNet26 = RESNET_26, ResNet34 = RESNET_34, ResNet50 = RESNET_50,
            ResNet101 = RESNET_101, ResNet152 = RESNET_152, ResNet18D = RESNET_18_D, ResNet26D = RESNET_26_D,
            ResNet34D = RESNET_34_D, ResNet50D = RESNET_50_D, ResNet101D = RESNET_101_D,
            ResNet152D = RESNET_152_D, WideResNet50 = WIDE_50, WideResNet101 = WIDE_101,
            ResNeXt50 = NEXT_50, ResNeXt101 = NEXT_101;
        mobilenet: MobileNetV3Small050 = SMALL_050, MobileNetV3Small075 = SMALL_075,
            MobileNetV3Small = SMALL_100, MobileNetV3Large075 = LARGE_075, MobileNetV3Large = LARGE_100,
            TfMobileNetV3Small = TF_SMALL_100, TfMobileNetV3Large = TF_LARGE_100;
        efficientnet: EfficientNetB0 = B0, EfficientNetB1 = B1, EfficientNetB2 = B2, EfficientNetB3 = B3,
            EfficientNetB4 = B4, EfficientNetB5 = B5, TfEfficientNetB0 = TF_B0, TfEfficientNetB1 = TF_B1,
            TfEfficientNetB2 = TF_B2, TfEfficientNetB3 = TF_B3, TfEfficientNetB4 = TF_B4,
            TfEfficientNetB5 = TF_B5, TfEfficientNetB6 = TF_B6, TfEfficientNetB7 = TF_B7;
        convnext: ConvNeXtAtto = ATTO, ConvNeXtFemto = FEMTO, ConvNeXtPico = PICO, ConvNeXtNano = NANO,
            ConvNeXtTiny = TINY, ConvNeXtSmall = SMALL, ConvNeXtBase = BASE, ConvNeXtLarge = LARGE,
            ConvNeXtXLarge = XLARGE;
        vit: VitTiny = TINY, VitSmall = SMALL, VitBase = BASE, VitLarge = LARGE, VitTiny384 = TINY_384,
            VitSmall384 = SMALL_384, VitBase384 = BASE_384, VitLarge384 = LARGE_384,
            VitSmallPatch32 = SMALL_PATCH_32, VitBasePatch32 = BASE_PATCH_32, DeitTiny = DEIT_TINY,
            DeitSmall = DEIT_SMALL, DeitBase = DEIT_BASE;
    }
    // The file, which has a `language::Family` named `FAMILY`, and its config. The first stays
    // first: it is the family of stored runs that name none.
    language {
        gpt2: Gpt2;
        opt: Opt;
        llama: Llama;
    }
    // The file, and its config, which implements `EncoderFamily`.
    encoders {
        bert: Bert;
    }
}
