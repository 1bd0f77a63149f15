// Loads a slot's engine, and then each one that replaces it: consumer SLOT
//
//   g++ -std=c++17 consumer.cpp -I/usr/local/cuda/include -lnvinfer -lnvinfer_plugin -o consumer

#include <NvInferPlugin.h>
#include <NvInferRuntime.h>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <memory>
#include <thread>
#include <vector>

namespace fs = std::filesystem;
using Engine = std::unique_ptr<nvinfer1::ICudaEngine>;

class Logger : public nvinfer1::ILogger {
  void log(Severity severity, char const* message) noexcept override {
    if (severity <= Severity::kWARNING) std::cerr << message << '\n';
  }
};

// Null if the file cannot be read, or TensorRT refuses it.
Engine load(nvinfer1::IRuntime& runtime, fs::path const& entry) {
  std::ifstream file(entry / "model.engine", std::ios::binary | std::ios::ate);
  if (!file) return nullptr;
  std::vector<char> plan(file.tellg());
  if (!file.seekg(0).read(plan.data(), plan.size())) return nullptr;
  return Engine(runtime.deserializeCudaEngine(plan.data(), plan.size()));
}

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: consumer SLOT\n";
    return 2;
  }
  fs::path const slot = argv[1];
  Logger logger;
  initLibNvInferPlugins(&logger, "");  // Some operators, such as RoiAlign, are plugins.
  // Declared first, since it must outlive its engines.
  std::unique_ptr<nvinfer1::IRuntime> runtime(nvinfer1::createInferRuntime(logger));
  if (!runtime) return 1;

  Engine engine;
  fs::path tried;
  while (true) {
    fs::path const entry = fs::weakly_canonical(slot);
    if (entry != tried) {
      tried = entry;
      if (Engine next = load(*runtime, entry)) {
        engine = std::move(next);
        std::cout << "loaded an engine with " << engine->getNbIOTensors() << " tensors" << std::endl;
      } else {  // A server goes on with the engine that it has.
        std::cerr << "cannot load " << slot << '\n';
      }
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(500));
  }
}
