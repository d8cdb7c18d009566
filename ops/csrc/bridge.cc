// The Grappler custom optimizer. It decides nothing: it hands the graph to the Python pass.

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <cstddef>
#include <memory>
#include <set>
#include <string>
#include <thread>
#include <utility>

#include "tensorflow/core/common_runtime/optimization_registry.h"
#include "tensorflow/core/framework/graph.pb.h"
#include "tensorflow/core/framework/node_def.pb.h"
#include "tensorflow/core/grappler/clusters/cluster.h"
#include "tensorflow/core/grappler/grappler_item.h"
#include "tensorflow/core/grappler/optimizers/custom_graph_optimizer.h"
#include "tensorflow/core/grappler/optimizers/custom_graph_optimizer_registry.h"
#include "tensorflow/core/public/session_options.h"

#if __has_include("tensorflow/core/common_runtime/graph_constructor.h")
#include "tensorflow/core/common_runtime/graph_constructor.h"
#define CASTWISE_IS_FUNCTION(options) (options).is_function_graph
#else
// These versions give a function's passes no config, so it cannot be mistaken for a session's graph.
#include "tensorflow/core/graph/graph_constructor.h"
#define CASTWISE_IS_FUNCTION(options) false
#endif

namespace castwise {
namespace {

using tensorflow::GraphDef;
using tensorflow::NodeDef;
using tensorflow::grappler::Cluster;
using tensorflow::grappler::CustomGraphOptimizer;
using tensorflow::grappler::CustomGraphOptimizerRegistry;
using tensorflow::grappler::GrapplerItem;
using Entry = tensorflow::RewriterConfig_CustomGraphOptimizer;
// The status class has had three names; this one is right in every version.
using Status = decltype(std::declval<CustomGraphOptimizer>().Init(nullptr));

// Takes a GraphDef, the config entry and the facts below, all serialized. To change the graph it
// calls castwise_reply with `reply`.
using Pass = void (*)(const char* graph, size_t graph_size, const char* entry, size_t entry_size,
                      const char* facts, size_t facts_size, void* reply);

// Python's own functions for its global lock, which the pass hands over so that we need not link to Python.
struct Interpreter {
  int (*holds_lock)();
  void* (*release)();
  void (*acquire)(void*);
};

Interpreter interpreter;
std::atomic<Pass> python_pass{nullptr};
std::atomic<int> calls_in_flight{0};

// Whether Grappler offered us the graph that this thread is preparing.
thread_local bool offered = false;

std::set<std::string>& OurNames() {
  static auto* names = new std::set<std::string>;
  return *names;
}

struct Reply {
  GraphDef* graph;
  bool given;
};

// Returns whether the pass has written a new graph to `rewritten`.
bool RunPass(const GraphDef& graph, const std::string& entry, const NodeDef& facts, GraphDef* rewritten) {
  Reply reply{rewritten, false};
  ++calls_in_flight;
  if (const Pass pass = python_pass.load()) {
    // A graph over protobuf's 2 GB serializes to nothing, which the pass reports.
    const std::string graph_bytes = graph.SerializeAsString();
    const std::string fact_bytes = facts.SerializeAsString();
    // Python runs signal handlers on its main thread. In a callback, what they raise would be lost.
    void* const held = interpreter.holds_lock() ? interpreter.release() : nullptr;
    std::thread(pass, graph_bytes.data(), graph_bytes.size(), entry.data(), entry.size(), fact_bytes.data(),
                fact_bytes.size(), &reply)
        .join();
    if (held != nullptr) interpreter.acquire(held);
  }
  --calls_in_flight;
  return reply.given;
}

// The thread that prepares the graph, as Python's threading.get_ident names it.
void AddThread(NodeDef* facts) { (*facts->mutable_attr())["thread"].set_i(pthread_self()); }

// What the pass must know beside the graph, as the attributes of a NodeDef.
NodeDef Facts(const Cluster* cluster, const GrapplerItem& item) {
  NodeDef facts;
  facts.set_name(item.id);
  AddThread(&facts);
  auto& attr = *facts.mutable_attr();
  for (const auto& feed : item.feed) attr["feeds"].mutable_list()->add_s(feed.first);
  for (const auto& name : item.fetch) attr["fetches"].mutable_list()->add_s(name);
  for (const auto& name : item.keep_ops) attr["fetches"].mutable_list()->add_s(name);
  if (cluster != nullptr) {
    for (const auto& device : cluster->GetDevices()) {
      const auto& environment = device.second.environment();
      const auto architecture = environment.find("architecture");
      if (device.second.type() == "GPU" && architecture != environment.end()) {
        attr["gpu_architectures"].mutable_list()->add_s(architecture->second);
      }
    }
  }
  return facts;
}

// Later releases give an optimizer the session's config, as a member of this name that hides this one.
constexpr std::nullptr_t config_proto_ = nullptr;

void AddSwitches(std::nullptr_t, NodeDef*) {}

void AddSwitches(const tensorflow::ConfigProto& config, NodeDef* facts) {
  (*facts->mutable_attr())["optimizer_options"].set_s(
      config.graph_options().optimizer_options().SerializeAsString());
}

// Grappler also offers each library function on its own, and tf.data offers its functions from its
// own threads. The pass has seen the former with their callers, and leaves the latter alone.
bool IsLoneFunction(const GrapplerItem& item) {
  const auto& options = item.optimization_options();
  return !options.allow_pruning_stateful_and_dataset_ops && !options.is_eager_mode;
}

bool HasRecurrentOps(const GraphDef& graph) {
  for (const NodeDef& node : graph.node()) {
    if (node.op().rfind("CudnnRNNBackprop", 0) == 0) return true;
  }
  return false;
}

class Bridge : public CustomGraphOptimizer {
 public:
  std::string name() const override { return "CastwiseOptimizer"; }

  bool UsesFunctionLibrary() const override { return true; }

  Status Init(const Entry* entry) override {
    if (entry != nullptr) entry_ = entry->SerializeAsString();
    return Status();
  }

  Status Optimize(Cluster* cluster, const GrapplerItem& item, GraphDef* optimized) override {
    // Grappler makes two rounds over a graph with one instance. The second lets the remapper fuse what
    // the first lowered. It has news for us only if it has inlined Keras 2's recurrent layers, whose
    // ops and gradients were in separate functions until then.
    const bool is_recurrent = HasRecurrentOps(item.graph);
    const bool has_inlined = !std::exchange(was_recurrent_, is_recurrent) && is_recurrent;
    const bool is_new = (!std::exchange(ran_, true) || has_inlined) && !IsLoneFunction(item);
    offered |= is_new;
    NodeDef facts = Facts(cluster, item);
    AddSwitches(config_proto_, &facts);
    if (!is_new || !RunPass(item.graph, entry_, facts, optimized)) *optimized = item.graph;
    return Status();
  }

  // Pure virtual in TensorFlow 1.15 and absent from later versions, hence no `override`.
  void Feedback(Cluster*, const GrapplerItem&, const GraphDef&, double) {}

 private:
  std::string entry_;
  bool ran_ = false;
  bool was_recurrent_ = false;
};

// A session skips Grappler without a word when the graph has under four nodes, when the meta
// optimizer is off, and in 1.15 when a fed tensor is not a placeholder. This runs right after.
class SkippedByGrappler : public tensorflow::GraphOptimizationPass {
 public:
  Status Run(const tensorflow::GraphOptimizationPassOptions& options) override {
    if (std::exchange(offered, false) || CASTWISE_IS_FUNCTION(options)) return Status();
    if (options.session_options == nullptr || options.graph == nullptr) return Status();
    const auto& rewriter = options.session_options->config.graph_options().rewrite_options();
    for (const Entry& entry : rewriter.custom_optimizers()) {
      if (OurNames().count(entry.name()) == 0) continue;
      const Status status = Rewrite(entry, options);
      if (!status.ok()) return status;
    }
    return Status();
  }

 private:
  static Status Rewrite(const Entry& entry, const tensorflow::GraphOptimizationPassOptions& options) {
    GraphDef graph, rewritten;
    (*options.graph)->ToGraphDef(&graph);
    NodeDef facts;
    facts.set_name("tf_graph");
    AddThread(&facts);
    AddSwitches(options.session_options->config, &facts);
    if (!RunPass(graph, entry.SerializeAsString(), facts, &rewritten)) return Status();

    Status status = options.flib_def->AddLibrary(rewritten.library());
    if (!status.ok()) return status;
    tensorflow::GraphConstructorOptions placed;
    placed.allow_internal_ops = placed.expect_device_spec = true;
    std::unique_ptr<tensorflow::Graph> result(new tensorflow::Graph(tensorflow::OpRegistry::Global()));
    status = tensorflow::ConvertGraphDefToGraph(placed, rewritten, result.get());
    if (status.ok()) options.graph->swap(result);
    return status;
  }
};

}  // namespace
}  // namespace castwise

#define CASTWISE_EXPORT extern "C" __attribute__((visibility("default")))

// Returns false if the name is taken: registering it twice would abort the process.
CASTWISE_EXPORT bool castwise_register(const char* name) {
  using castwise::CustomGraphOptimizerRegistry;
  for (const auto& taken : CustomGraphOptimizerRegistry::GetRegisteredOptimizers()) {
    if (taken == name) return false;
  }
  CustomGraphOptimizerRegistry::RegisterOptimizerOrDie([] { return new castwise::Bridge; }, name);
  castwise::OurNames().insert(name);
  return true;
}

CASTWISE_EXPORT void castwise_attach(castwise::Pass pass, int (*holds_lock)(), void* (*release)(),
                                     void (*acquire)(void*)) {
  using tensorflow::OptimizationPassRegistry;
  castwise::interpreter = {holds_lock, release, acquire};
  if (castwise::python_pass.exchange(pass) != nullptr) return;
  OptimizationPassRegistry::Global()->Register(
      OptimizationPassRegistry::POST_REWRITE_FOR_EXEC, 0,
      std::unique_ptr<tensorflow::GraphOptimizationPass>(new castwise::SkippedByGrappler));
}

// Stops the calls into Python before the interpreter ends. The wait is bounded because a forked
// child inherits the count of calls but not the threads that make them.
CASTWISE_EXPORT void castwise_detach() {
  castwise::python_pass = nullptr;
  for (int waited = 0; castwise::calls_in_flight > 0 && waited < 500; ++waited) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

CASTWISE_EXPORT bool castwise_reply(void* handle, const char* graph, size_t size) {
  auto* reply = static_cast<castwise::Reply*>(handle);
  reply->given = reply->graph->ParseFromArray(graph, static_cast<int>(size));
  return reply->given;
}
