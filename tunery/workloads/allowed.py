"""What TIR and traces from outside may hold. Whatever is not listed is refused."""

# ruff: noqa: SIM905

NODES = frozenset(
    """
    None bool int float DataType ffi.String ffi.Array ffi.Map
    ir.Call ir.DictAttrs ir.FloatImm ir.FuncType ir.GlobalVar ir.IRModule ir.IntImm ir.Op
    ir.PointerType ir.PrimType ir.Range ir.SequentialSpan ir.Source ir.SourceMap ir.SourceName
    ir.Span ir.StringImm ir.StringType ir.TensorLoad ir.TensorRegion ir.TupleType ir.Type ir.Var
    prim.Add prim.And prim.BitwiseAnd prim.BitwiseNot prim.BitwiseOr prim.BitwiseXor prim.Broadcast
    prim.Cast prim.Div prim.EQ prim.FloorDiv prim.FloorMod prim.GE prim.GT prim.LE prim.LShift
    prim.LT prim.Let prim.Max prim.Min prim.Mod prim.Mul prim.NE prim.Not prim.Or prim.RShift
    prim.Ramp prim.Select prim.Shuffle prim.Sub
    relax.FuncType relax.ObjectType relax.ShapeType relax.TensorType relax.expr.ShapeExpr
    s_tir.MatchBufferRegion s_tir.SBlock s_tir.SBlockRealize
    tirx.AllocBuffer tirx.AssertStmt tirx.AttrStmt tirx.Axis tirx.Bind tirx.Break
    tirx.BufferRegionType tirx.BufferStore tirx.BufferType tirx.Continue tirx.Evaluate tirx.For
    tirx.IfThenElse tirx.IndexMap tirx.Iter tirx.IterVar tirx.PrimFunc tirx.Return tirx.SeqStmt
    tirx.TileLayout tirx.While
    """.split()
)

# The operations that compute a value from their arguments and do nothing else.
CALLS = frozenset(
    """
    acos acosh asin asinh atan atan2 atanh ceil clz copysign cos cosh erf exp exp10 exp2 fabs floor
    fma fmod hypot if_then_else isnan ldexp likely log log10 log1p log2 nearbyint nextafter popcount
    pow q_multiply_shift q_multiply_shift_per_axis reinterpret round rsqrt sigmoid sin sinh sqrt tan
    tanh trunc
    """.split()
)

# Of loops, blocks and allocations: those that TOPI, TVMScript and TVM's schedulers write.
_ANNOTATIONS = frozenset(
    """
    auto_copy auto_scheduler_simplify_const_tensor_indices axis buffer_dim_align const_matrix
    double_buffer_scope irregular_loop_mark layout_free_placeholders local_stage permuted_layout
    pragma_auto_unroll_max_step pragma_loop_partition_hint pragma_unroll_explicit pragma_vectorize
    require_bound_predicate schedule_rule software_pipeline_async_stages software_pipeline_order
    software_pipeline_stage tirx.manifest_shared_memory_local_stage
    tirx.script_parsing_detect_access vector_bytes warp_execution
    """.split()
)

# Schedule primitives, less those that let a trace misstate what a block reads, writes or holds.
INSTRUCTIONS = frozenset(
    """
    AddUnitLoop Annotate Bind Blockize CacheIndex CacheInplace CacheRead CacheWrite ComputeAt
    ComputeInline DecomposePadding DecomposeReduction EnterPostproc Fuse FuseReductionEpilogue
    GetChildBlocks GetConsumers GetLoops GetOutputBlocks GetProducers GetSBlock LoopPartition Merge
    PadEinsum Parallel RFactor ReIndex ReadAt ReindexCacheRead ReindexCacheWrite Reorder
    ReorderBlockIterVar ReverseComputeAt ReverseComputeInline RollingBuffer SampleCategorical
    SampleComputeLocation SamplePartitionedTile SamplePerfectTile SetScope Split StorageAlign
    Tensorize TransformBlockLayout TransformLayout Unannotate Unroll Vectorize WriteAt
    """.split()
)


def is_annotation(key: object) -> bool:
    return isinstance(key, str) and (key in _ANNOTATIONS or key.startswith("meta_schedule."))
