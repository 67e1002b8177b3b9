import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.common.quota.ClientQuotaAlteration;
import org.apache.kafka.common.quota.ClientQuotaEntity;

/** Sets a client's fetch quota. Arguments: servers, client id, bytes per second (0 removes it). */
void main(String[] arguments) throws Exception {
    var rate = Double.parseDouble(arguments[2]);
    var client = new ClientQuotaEntity(Map.of(ClientQuotaEntity.CLIENT_ID, arguments[1]));
    var change = new ClientQuotaAlteration.Op("consumer_byte_rate", rate > 0 ? rate : null);
    try (var admin = Admin.create(Map.of("bootstrap.servers", arguments[0]))) {
        admin.alterClientQuotas(List.of(new ClientQuotaAlteration(client, List.of(change)))).all().get();
    }
}
