// Replays flows on given paths in SimGrid 3.32, under plain max-min sharing.
//
//   driver {direct|actors} CASE FINISH [--cfg=...]
//
// CASE has "hosts links flows rounds", each link's bytes per second, and then for each flow
// "src dst bytes start_seconds link_count link...", in order of start. All flows repeat each round.
// FINISH gets the CPU seconds of the simulation alone, and each flow's last finish in seconds.
#include <simgrid/s4u.hpp>

#include <cstdio>
#include <ctime>
#include <fstream>
#include <string>
#include <unordered_set>
#include <vector>

namespace sg = simgrid::s4u;

struct Flow {
  int src, dst;
  uint64_t bytes;
  double start, finish;
};

struct Case {
  std::vector<sg::Host*> hosts;
  std::vector<Flow> flows;
  int rounds;
};

static Case read_case(const char* path) {
  std::ifstream in(path);
  Case c;
  size_t host_count, link_count, flow_count;
  in >> host_count >> link_count >> flow_count >> c.rounds;
  auto* zone = sg::create_full_zone("fabric");
  for (size_t i = 0; i < host_count; i++)
    c.hosts.push_back(zone->create_host("gpu" + std::to_string(i), 1e9)->seal());
  std::vector<sg::LinkInRoute> links;  // Latency stays 0, since SimGrid weights shares by it.
  for (double rate; links.size() < link_count && in >> rate;)
    links.emplace_back(zone->create_link("link" + std::to_string(links.size()), rate)->seal());
  std::unordered_set<size_t> routed;
  c.flows.resize(flow_count);
  for (Flow& f : c.flows) {
    size_t length;
    in >> f.src >> f.dst >> f.bytes >> f.start >> length;
    std::vector<sg::LinkInRoute> route;
    for (size_t link; route.size() < length && in >> link;) route.push_back(links[link]);
    if (routed.insert(f.src * host_count + f.dst).second)
      zone->add_route(c.hosts[f.src]->get_netpoint(), c.hosts[f.dst]->get_netpoint(), nullptr,
                      nullptr, route, false);
  }
  zone->seal();
  return c;
}

static void sleep_until(double time) {
  if (time > sg::Engine::get_clock()) sg::this_actor::sleep_until(time);
}

// One actor starts every flow, and each round waits for all of the round before.
static void spawn_direct(Case& c) {
  sg::Actor::create("all", c.hosts[0], [&c] {
    for (int round = 0; round < c.rounds; round++) {
      std::vector<sg::CommPtr> comms;
      for (const Flow& f : c.flows) {
        sleep_until(f.start);
        comms.push_back(sg::Comm::sendto_async(c.hosts[f.src], c.hosts[f.dst], f.bytes));
      }
      for (size_t i = 0; i < comms.size(); i++)
        c.flows[i].finish = comms[i]->wait()->get_finish_time();
    }
  });
}

// A host starts its next round once its own sends and receives are done.
static void spawn_actors(Case& c) {
  std::vector<std::vector<std::pair<Flow*, sg::Mailbox*>>> work(c.hosts.size());
  for (size_t i = 0; i < c.flows.size(); i++) {
    auto* box = sg::Mailbox::by_name(std::to_string(i));
    work[c.flows[i].src].emplace_back(&c.flows[i], box);
    work[c.flows[i].dst].emplace_back(&c.flows[i], box);
  }
  for (int me = 0; me < int(c.hosts.size()); me++)
    sg::Actor::create("rank", c.hosts[me], [me, rounds = c.rounds, mine = std::move(work[me])] {
      Flow* received;
      for (int round = 0; round < rounds; round++) {
        std::vector<sg::CommPtr> comms;
        for (auto [f, box] : mine) {
          sleep_until(f->start);
          comms.push_back(f->src == me ? box->put_async(f, f->bytes)
                                       : box->get_async<Flow>(&received));
        }
        for (size_t i = 0; i < comms.size(); i++)
          mine[i].first->finish = comms[i]->wait()->get_finish_time();
      }
    });
}

int main(int argc, char** argv) {
  // These come first, so that a --cfg on the command line overrides them.
  std::vector<std::string> settings = {
      argv[0], "--log=root.thres:warning", "--cfg=network/model:CM02",
      "--cfg=network/crosstraffic:0", "--cfg=surf/precision:1e-15",
      "--cfg=contexts/stack-size:128"};
  settings.insert(settings.end(), argv + 1, argv + argc);
  std::vector<char*> args;
  for (auto& setting : settings) args.push_back(setting.data());
  argc = args.size();
  args.push_back(nullptr);
  sg::Engine engine(&argc, args.data());
  if (argc != 4) return std::fputs("usage: driver {direct|actors} CASE FINISH\n", stderr), 2;

  Case c = read_case(args[2]);
  std::clock_t began = std::clock();
  (std::string(args[1]) == "direct" ? spawn_direct : spawn_actors)(c);
  engine.run();
  double cpu_s = double(std::clock() - began) / CLOCKS_PER_SEC;

  std::ofstream out(args[3]);
  out.precision(17);
  out << cpu_s << '\n';
  for (const Flow& f : c.flows) out << f.finish << '\n';
}
