//! Random models that are written from primitives, with the samples on any axis and tensors of any type.

use shardwise_graph::{DType, Expr, Reduction};

use crate::models::Builder;

impl Builder {
    /// Every step takes and gives `[samples, length, width]`. Those are often equal.
    pub fn primitives(&self, samples: usize) -> Expr {
        let (graph, random) = (&self.graph, &self.random);
        let shape = [samples, random.pick(&[samples, 1, 3, 5]), 2 * random.pick(&[samples, 2, 3])];
        let mut x = graph.input("x", shape);
        for _ in 0..2 + random.below(6) {
            x = self.linear(&x, shape[2]).tanh();
            x = self.layer(|| self.primitive_step(&x));
        }
        graph.output("features", &x);
        let labels = graph.integer_input("labels", &shape[..2]);
        let losses = self.linear(&x, 5).cross_entropy(&labels, Reduction::None);
        self.mask(&x).reshape(&shape[..2]).select(&losses, &graph.scalar(0.0)).mean()
    }

    fn mask(&self, x: &Expr) -> Expr {
        self.graph.boolean_input("mask", [x.shape()[0], x.shape()[1], 1])
    }

    /// Computed integers in `0..limit`, in the shape of `x`.
    fn ids(&self, x: &Expr, limit: usize) -> Expr {
        let given = self.graph.integer_input("ids", [x.shape()[0], x.shape()[1], 1]);
        let (ids, limit) =
            (given * self.graph.arange(x.channels()), self.graph.integer(limit as i32));
        &ids - ids.floor_div(&limit) * limit
    }

    /// Keeps equal elements apart, between which rounding would decide.
    fn noise(&self, x: &Expr) -> Expr {
        self.graph.normal(x.shape(), &self.graph.integer_input("counter", [2]))
    }

    fn state(&self, shape: &[usize], dtype: DType) -> Expr {
        self.graph.typed_state(&format!("state {}", self.steps.borrow().len()), shape, dtype)
    }

    fn primitive_step(&self, x: &Expr) -> Expr {
        let (graph, random, shape) = (&self.graph, &self.random, x.shape());
        let ([n, t, c], axis) = ([shape[0], shape[1], shape[2]], random.below(3));
        let size = shape[axis];
        let dtype = random.pick(&[DType::I32, DType::Bool, DType::U8, DType::BF16, DType::F16]);
        // Small whole numbers, which every type but the booleans holds exactly.
        let rounded = || (x + self.noise(x)).abs().floor().cast(dtype);
        match random.below(19) {
            0 => x.swap_axes(0, 1).matmul(&self.parameter(&[c, c])).swap_axes(0, 1),
            1 => {
                let rows = self.dropout(&x.swap_axes(0, 1).reshape([t * n, c]));
                rows.matmul(&self.parameter(&[c, c])).reshape([t, n, c]).swap_axes(0, 1)
            }
            2 => {
                let columns = x.reshape([n * t, c]).transpose();
                self.parameter(&[c, c]).matmul(&columns).transpose().reshape(shape)
            }
            3 => self.mask(x).select(&x.sin(), &self.parameter(&[c])),
            4 => x.pad(axis, [1, size], 0.5).cos().slice_by(axis, 1..2 * size + 1, 2),
            5 => x.cumsum(axis),
            6 => x.gather(axis, &self.ids(x, size)),
            7 => x.scatter_add(axis, &self.ids(x, size), &x.erf()),
            8 => x + x.flip(axis) * rounded().flip(random.below(3)),
            9 => x * (x + self.noise(x)).argmax(axis).unsqueeze(axis),
            10 => x.matmul(&self.state(&[c, c], DType::BF16)),
            11 => {
                let ids = self.ids(x, 7).slice(2, c - 1..c).reshape([n, t]);
                x + self.state(&[7, c], dtype).lookup(&ids)
            }
            12 => {
                let twice = graph.concat(&[rounded(), rounded()], axis);
                x * twice.slice(axis, size / 2..size / 2 + size)
            }
            13 => {
                let kept = self.state(&shape, dtype);
                graph.assign(&kept, &self.mask(x).select(&rounded(), &kept));
                x + kept
            }
            14 => x * (x.square().mean_over(&[axis]) + 0.1).rsqrt().unsqueeze(axis),
            15 => (x.exp() + 1.0).log().pow(&x.sigmoid()).minimum(&self.parameter(&[t, 1])),
            16 => x + self.noise(x).matmul(&self.parameter(&[c, c])),
            17 => {
                let both =
                    graph.concat(&[x.clone(), x.square()], 0).matmul(&self.parameter(&[c, c]));
                both.slice(0, 0..n) * both.slice(0, n..2 * n)
            }
            _ => {
                let heads = |x: &Expr| x.reshape([n, t, 2, c / 2]).swap_axes(1, 2);
                let [queries, values] =
                    [(); 2].map(|()| heads(&x.matmul(&self.parameter(&[c, c]))));
                let scores = queries.matmul(&heads(x).transpose());
                let is_seen = self.mask(x).reshape([n, 1, 1, t]);
                let weights = is_seen.select(&scores, &graph.scalar(-30.0)).softmax();
                weights.matmul(&values).swap_axes(1, 2).reshape(shape)
            }
        }
    }
}
