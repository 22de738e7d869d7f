use std::collections::HashMap;

use shardwise_nn::{Fan, Generator, Init, WeightFile};

use crate::{SMALL_NET_SEED, assert_close, fixture, fixture_path, small_net_parameters};

#[test]
fn one_seed_gives_pytorchs_values() {
    let expected: HashMap<String, Vec<f32>> = fixture("initialisers.json");
    let standard = Init::Normal { mean: 0.0, std: 1.0 };
    let cases: [(&str, Init, &[usize]); 11] = [
        ("uniform", Init::Uniform { low: -2.0, high: 3.0 }, &[7]),
        ("normal_3", Init::Normal { mean: 1.0, std: 2.0 }, &[3]),
        ("normal_16", standard, &[16]),
        ("normal_15", standard, &[15]),
        ("normal_37", Init::Normal { mean: -1.0, std: 0.5 }, &[37]),
        ("normal_9001", standard, &[9001]),
        ("uniform_2000", Init::Uniform { low: 0.0, high: 1.0 }, &[2000]),
        ("kaiming_normal_in", Init::KaimingNormal(Fan::In), &[3, 2, 1, 3]),
        ("kaiming_normal_out", Init::KaimingNormal(Fan::Out), &[3, 2, 1, 3]),
        ("kaiming_uniform_in", Init::KaimingUniform(Fan::In), &[2, 5]),
        ("kaiming_uniform_out", Init::KaimingUniform(Fan::Out), &[2, 5]),
    ];
    let mut generator = Generator::new((1 << 32) + 1234);
    for (name, init, shape) in cases {
        let (values, last) = (init.values(shape, &mut generator), &expected[name]);
        assert_close(name, &values[values.len() - last.len()..], last, 2e-6);
    }
}

#[test]
fn layers_start_as_pytorchs_do() {
    let file = WeightFile::open(fixture_path("small_net.safetensors")).unwrap();
    let mut generator = Generator::new(SMALL_NET_SEED);
    for parameter in small_net_parameters() {
        let values = parameter.initial_values(&mut generator);
        assert_close(&parameter.name, &values, &file.read(&parameter).unwrap(), 1e-7);
    }
}
