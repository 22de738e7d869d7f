//! Taking tensors apart, as recurrent nets do with their steps and their gates.

use crate::Expr;

impl Expr {
    /// Removes `axis`, which has size 1.
    pub fn squeeze(&self, axis: usize) -> Expr {
        let mut shape = self.shape();
        if shape.get(axis) != Some(&1) {
            return self.graph.fail("squeeze", format!("{shape:?} has no axis {axis} of size 1"));
        }
        shape.remove(axis);
        self.reshape(shape)
    }

    /// Cuts `axis` into `N` equal parts: `let [gate, value] = x.chunk(2);`.
    pub fn chunk<const N: usize>(&self, axis: usize) -> [Expr; N] {
        let size = self.size("chunk", axis).unwrap_or(0);
        if !size.is_multiple_of(N) {
            let mistake =
                self.graph.fail("chunk", format!("{size} positions are not {N} equal parts"));
            return std::array::from_fn(|_| mistake.clone());
        }
        std::array::from_fn(|part| self.slice(axis, size / N * part..size / N * (part + 1)))
    }

    /// What lies at each position of `axis`, without that axis. It undoes
    /// [`Graph::stack`](crate::Graph::stack).
    pub fn unbind(&self, axis: usize) -> Vec<Expr> {
        let size = self.size("unbind", axis).unwrap_or(1);
        (0..size).map(|at| self.slice(axis, at..at + 1).squeeze(axis)).collect()
    }

    /// A [`lookup`](Self::lookup) through which the row `padding` gets no gradient: PyTorch's `padding_idx`.
    pub fn lookup_with_padding(&self, ids: &Expr, padding: i32) -> Expr {
        let rows = self.lookup(ids);
        ids.equal(&self.graph.integer(padding)).unsqueeze_last().select(&rows.detach(), &rows)
    }
}
