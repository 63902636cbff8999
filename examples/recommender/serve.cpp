// Scores histories with an exported recommender, with no Python in the process.
//
//   serve model.pt2 "3 17 42" "8 1"
//   serve paper.pt2 "3@100 17@160 42@160 @900" "8@40 1@75 @900"
//
// Each argument is one history of item numbers. For a model with the relative bias, each item has its time, and
// the request's time comes last. Prints a line of ten item:score pairs for each history.

#include <ATen/ATen.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <iostream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

struct Batch {
  std::vector<int64_t> items, offsets{0}, key_times, query_times;
};

void append_history(const std::string& text, int64_t item_count, std::vector<int64_t>& items) {
  std::istringstream words(text);
  const size_t before = items.size();
  bool valid = true;
  for (int64_t item; words >> item; items.push_back(item)) valid &= item >= 0 && item < item_count;
  if (!valid || !words.eof() || items.size() == before) {
    throw std::invalid_argument("a history must be item numbers from 0 to " + std::to_string(item_count - 1) +
                                ", got \"" + text + "\"");
  }
}

void append_timed_history(const std::string& text, int64_t item_count, Batch& batch) {
  std::istringstream words(text);
  std::vector<int64_t> times;
  const auto read_time = [&] {
    int64_t time;
    if (words.get() != '@' || !std::isdigit(words.peek()) || !(words >> time)) return false;
    times.push_back(time);
    return true;
  };
  bool valid = true;
  for (int64_t item = 0; valid && (words >> std::ws).peek() != '@'; batch.items.push_back(item)) {
    valid = words >> item && item >= 0 && item < item_count && read_time();
  }
  if (!valid || times.empty() || !read_time() || !(words >> std::ws).eof()) {
    throw std::invalid_argument("this model needs histories like \"ITEM@TIME ITEM@TIME @REQUEST_TIME\", with item "
                                "numbers from 0 to " + std::to_string(item_count - 1) + ", got \"" + text + "\"");
  }
  if (!std::is_sorted(times.begin(), times.end())) {
    throw std::invalid_argument("a history's times must not decrease, got \"" + text + "\"");
  }
  // A query's time is that of the next item, and for the last item that of the request.
  batch.key_times.insert(batch.key_times.end(), times.begin(), times.end() - 1);
  batch.query_times.insert(batch.query_times.end(), times.begin() + 1, times.end());
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 3) throw std::invalid_argument("usage: serve MODEL.pt2 \"ITEM ITEM ...\" ...");
  // A package reads its inputs with the dtypes and strides of the export's example, and checks them only if asked.
  setenv("AOTI_RUNTIME_CHECK_INPUTS", "1", /*overwrite=*/1);
  torch::inductor::AOTIModelPackageLoader model(argv[1]);
  auto metadata = model.get_metadata();
  const at::Device device(metadata.at("AOTI_DEVICE_KEY"));
  const int64_t item_count = std::stoll(metadata.at("items"));
  const bool takes_times = metadata.count("times") > 0;

  Batch batch;
  for (int i = 2; i < argc; ++i) {
    if (takes_times) {
      append_timed_history(argv[i], item_count, batch);
    } else {
      append_history(argv[i], item_count, batch.items);
    }
    batch.offsets.push_back(batch.items.size());
  }
  const auto tensor = [&](const std::vector<int64_t>& values) { return at::tensor(values).to(device); };
  std::vector<at::Tensor> inputs{tensor(batch.items), tensor(batch.offsets)};
  if (takes_times) inputs.insert(inputs.end(), {tensor(batch.key_times), tensor(batch.query_times)});
  const at::Tensor scores = model.run(inputs)[0].cpu();

  const auto [values, best] = scores.topk(std::min<int64_t>(10, scores.size(1)));
  for (int64_t user = 0; user < best.size(0); ++user) {
    for (int64_t i = 0; i < best.size(1); ++i) {
      std::cout << (i ? " " : "") << best[user][i].item<int64_t>() << ':' << values[user][i].item<float>();
    }
    std::cout << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << "serve: " << error.what() << '\n';
  return 1;
}
