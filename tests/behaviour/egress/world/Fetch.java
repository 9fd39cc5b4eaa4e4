import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;

/** Fetches the first URL with Java's old client, and the second with its new one. */
public class Fetch {
    public static void main(String[] urls) throws Exception {
        String token = "Bearer " + System.getenv("API_TOKEN");
        var old = URI.create(urls[0]).toURL().openConnection();
        old.setRequestProperty("Authorization", token);
        System.out.println(new String(old.getInputStream().readAllBytes()));
        var request = HttpRequest.newBuilder(URI.create(urls[1])).header("Authorization", token);
        var text = HttpResponse.BodyHandlers.ofString();
        System.out.println(HttpClient.newHttpClient().send(request.build(), text).body());
    }
}
