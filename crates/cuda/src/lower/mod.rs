use crate::Target;
use crate::launch::Launch;
pub(crate) struct Lowering {
    pub launches: Vec<Launch>,
    pub steps: Vec<usize>,
    pub temporaries: Vec<usize>,
    pub target: Target,
}
impl Lowering {
    pub fn new(_: shardwise_graph::Precision, target: Target) -> Self {
        Self { launches: Vec::new(), steps: Vec::new(), temporaries: Vec::new(), target }
    }
    pub fn plan(&mut self, _: &shardwise_plan::Plan) {
        unimplemented!("lowering")
    }
    pub fn large_product(&mut self) -> f64 {
        unimplemented!("lowering")
    }
}
